"""Who is at the other end of a socket."""

import socket
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address


@dataclass(frozen=True)
class Peer:
    address: IPv4Address | IPv6Address | None  # None on a Unix socket
    uid: int | None = None

    @classmethod
    def at(cls, host: str) -> "Peer":
        address = ip_address(host)
        return cls(getattr(address, "ipv4_mapped", None) or address)

    @classmethod
    def of(cls, connection: socket.socket) -> "Peer":
        if connection.family != socket.AF_UNIX:
            return cls.at(connection.getpeername()[0])
        if not hasattr(socket, "SO_PEERCRED"):
            return cls(None)
        _, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return cls(None, uid)

    @property
    def is_loopback(self) -> bool:
        return self.address is not None and self.address.is_loopback

    @property
    def is_local(self) -> bool:
        return self.address is None or self.address.is_loopback

    def is_allowed_by(self, networks: Iterable[IPv4Network | IPv6Network]) -> bool:
        return self.address is None or any(self.address in network for network in networks)

    def __str__(self) -> str:
        return str(self.address or "local")
