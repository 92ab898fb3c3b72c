"""Who is at the other end of a socket."""

import socket
import struct
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address


@dataclass(frozen=True)
class Peer:
    address: IPv4Address | IPv6Address | None  # None on a Unix socket
    uid: int | None = None

    @classmethod
    def of(cls, connection: socket.socket) -> "Peer":
        if connection.family != socket.AF_UNIX:
            address = ip_address(connection.getpeername()[0])
            return cls(getattr(address, "ipv4_mapped", None) or address)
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

    def __str__(self) -> str:
        return str(self.address or "local")
