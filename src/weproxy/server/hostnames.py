"""Whether a certificate is for a host, by libpq's rules for sslmode=verify-full.

OpenSSL's own check is narrower. For one, it never looks for an IP address in the common name.
"""

from collections.abc import Mapping
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any


def is_for_host(certificate: Mapping[str, Any], host: str) -> bool:
    """`certificate` is as `getpeercert` gives it. Its common name counts unless it has a name of the host's kind."""
    alternatives = certificate.get("subjectAltName", ())
    names = [value for kind, value in alternatives if kind == "DNS"]
    addresses = [_address(value) for kind, value in alternatives if kind == "IP Address"]
    if (address := _address(host)) and address in addresses:
        return True
    if not (addresses if address else names):
        names += [value for part in certificate.get("subject", ()) for key, value in part if key == "commonName"][:1]
    return any(_matches(name.encode().lower(), host.encode().lower()) for name in names)


def _matches(name: bytes, host: bytes) -> bool:
    """A leading * stands for one label."""
    label, _, domain = host.partition(b".")
    return name == host or (bool(label and domain) and name == b"*." + domain)


def _address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None
