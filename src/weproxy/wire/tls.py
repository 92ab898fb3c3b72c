"""TLS settings for both legs."""

import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from weproxy.errors import UserError

ALPN = "postgresql"

_ATTEMPTS = {"disable": (False,), "allow": (False, True), "prefer": (True, False)}


@dataclass(frozen=True)
class OwnCertificate:
    """What the proxy shows its clients."""

    context: ssl.SSLContext
    encoded: bytes

    @classmethod
    def read(cls, certificate: Path, key: Path | None) -> "OwnCertificate":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols([ALPN])
        context.num_tickets = 0  # Postgres clients resume no sessions
        try:
            context.load_cert_chain(certificate, key, password=b"")  # without one, OpenSSL would prompt
            first = re.search(rf"(?s){ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", certificate.read_text("latin-1"))
        except OSError as error:
            raise UserError(
                f"cannot use the certificate {certificate} with the key {key or 'in it'} ({error.strerror});"
                " they must be a matching pair of PEM files, without a passphrase"
            ) from error
        return cls(context, ssl.PEM_cert_to_DER_cert(first[0]) if first else b"")


@dataclass(frozen=True)
class UpstreamTls:
    """libpq's ssl* options, with its defaults."""

    attempts: tuple[bool, ...]  # whether to use TLS, in the order to try
    context: ssl.SSLContext
    sends_name: bool
    shows_certificate: bool

    @classmethod
    def of(cls, options: Mapping[str, str]) -> "UpstreamTls":
        if options.get("gssencmode") == "require":
            raise UserError("gssencmode=require is not supported; use sslmode")
        mode = options.get("sslmode", "prefer")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = mode == "verify-full"
        context.set_alpn_protocols([ALPN])
        try:
            for option, limit in (("ssl_min_protocol_version", "minimum"), ("ssl_max_protocol_version", "maximum")):
                if version := options.get(option):
                    setattr(context, f"{limit}_version", ssl.TLSVersion[f"TLSv{version[4:].replace('.', '_')}"])
            if mode != "disable":
                _load_trust(context, mode, options)
            shows_certificate = mode != "disable" and _load_identity(context, options)
        except (OSError, KeyError) as error:
            raise UserError(f"cannot use the ssl options of the database's address: {error}") from error
        sends_name = context.check_hostname or options.get("sslsni") != "0"
        return cls(_ATTEMPTS.get(mode, (True,)), context, sends_name, shows_certificate)


def _load_trust(context: ssl.SSLContext, mode: str, options: Mapping[str, str]) -> None:
    """If there is a root certificate, libpq checks the server's against it in every mode."""
    if options.get("sslrootcert") == "system":
        context.load_default_certs()
    elif root := _file(options, "sslrootcert", "root.crt"):
        context.load_verify_locations(root)
        revoked, folder = _file(options, "sslcrl", "root.crl"), options.get("sslcrldir")
        if revoked or folder:
            context.load_verify_locations(revoked, folder)
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    elif mode.startswith("verify"):
        raise UserError(f"sslmode={mode} needs a root certificate; name an existing file, or system, in sslrootcert")
    else:
        context.verify_mode = ssl.CERT_NONE


def _load_identity(context: ssl.SSLContext, options: Mapping[str, str]) -> bool:
    certificate = _file(options, "sslcert", "postgresql.crt")
    if certificate is None or options.get("sslcertmode") == "disable":
        return False
    context.load_cert_chain(certificate, _file(options, "sslkey", "postgresql.key"), options.get("sslpassword", ""))
    return True


def _file(options: Mapping[str, str], option: str, default: str) -> str | None:
    path = options.get(option) or os.path.expanduser(f"~/.postgresql/{default}")  # noqa: PTH111
    return path if os.path.exists(path) else None  # noqa: PTH110  (unlike Path's, these take a closed home calmly)
