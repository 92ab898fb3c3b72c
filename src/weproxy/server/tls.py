"""TLS settings for the connections to clients and to Postgres."""

import errno
import os
import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Thread

from weproxy.errors import UserError

ALPN = "postgresql"

_UNUSABLE = "a file is not valid PEM, the key does not match the certificate, or its passphrase is wrong"
_ATTEMPTS = {"disable": (False,), "allow": (False, True), "prefer": (True, False)}


class PemFiles:
    """Files as they were when first read. A worker that starts later must get these, whatever is on disk by then."""

    def __init__(self) -> None:
        self._contents: dict[str, bytes | None] = {}

    def exists(self, path: str) -> bool:
        if path not in self._contents:
            self._contents[path] = Path(path).read_bytes() if os.access(path, os.F_OK) else None
        return self._contents[path] is not None

    def read(self, path: str) -> bytes:
        if not self.exists(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return self._contents[path] or b""

    @contextmanager
    def joined(self, *paths: str | None) -> Iterator[str]:
        """The name of a pipe that gives their contents once. OpenSSL takes only names, and a key must stay off disk."""
        contents = b"\n".join(self.read(path) for path in paths if path)
        reading, writing = os.pipe()
        Thread(target=_fill, args=(writing, contents), daemon=True).start()  # a bundle can exceed the pipe's buffer
        try:
            yield f"/dev/fd/{reading}"
        except OSError as error:
            if error.errno == errno.ESPIPE:  # left by OpenSSL's harmless seek, and reported in place of any real cause
                raise OSError(errno.EINVAL, _UNUSABLE) from None
            raise
        finally:
            os.close(reading)


def _fill(pipe: int, contents: bytes) -> None:
    with suppress(BrokenPipeError), os.fdopen(pipe, "wb") as stream:  # OpenSSL reads only as far as it needs
        stream.write(contents)


@dataclass(frozen=True)
class OwnCertificate:
    """The certificate that the proxy shows its clients."""

    context: ssl.SSLContext
    encoded: bytes

    @classmethod
    def read(cls, certificate: Path, key: Path | None, files: PemFiles) -> "OwnCertificate":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols([ALPN])
        context.num_tickets = 0  # Postgres clients resume no sessions
        try:
            with files.joined(str(certificate)) as chain, files.joined(str(key or certificate)) as secret:
                context.load_cert_chain(chain, secret, password=b"")  # without one, OpenSSL would prompt
            first = re.search(
                rf"(?s){ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", files.read(str(certificate)).decode("latin-1")
            )
        except OSError as error:
            raise UserError(
                f"cannot use the certificate {certificate} with the key {key or 'in it'} ({error.strerror});"
                " they must be PEM files, without a passphrase"
            ) from error
        return cls(context, ssl.PEM_cert_to_DER_cert(first[0]) if first else b"")


@dataclass(frozen=True)
class UpstreamTls:
    """libpq's ssl* options, with its defaults."""

    attempts: tuple[bool, ...]  # whether to use TLS, in the order to try
    context: ssl.SSLContext
    is_direct: bool  # the handshake starts without asking
    checks_name: bool
    sends_name: bool
    shows_certificate: bool

    @classmethod
    def of(cls, options: Mapping[str, str], files: PemFiles) -> "UpstreamTls":
        mode = options.get("sslmode", "prefer")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False  # the connector does that, as libpq would
        context.set_alpn_protocols([ALPN])
        try:
            for option, limit in (("ssl_min_protocol_version", "minimum"), ("ssl_max_protocol_version", "maximum")):
                if version := options.get(option):
                    setattr(context, f"{limit}_version", ssl.TLSVersion[f"TLSv{version[4:].replace('.', '_')}"])
            if mode != "disable":
                _load_trust(context, mode, options, files)
            shows_certificate = mode != "disable" and _load_identity(context, options, files)
        except (OSError, KeyError) as error:
            raise UserError(f"cannot use the ssl options of the database's address: {error}") from error
        return cls(
            _ATTEMPTS.get(mode, (True,)),
            context,
            is_direct=options.get("sslnegotiation") == "direct",
            checks_name=mode == "verify-full",
            sends_name=options.get("sslsni", "1").startswith("1"),
            shows_certificate=shows_certificate,
        )


def _load_trust(context: ssl.SSLContext, mode: str, options: Mapping[str, str], files: PemFiles) -> None:
    """If there is a root certificate, libpq checks the server's against it in every mode."""
    root, revoked = _path(options, "sslrootcert", "root.crt"), _path(options, "sslcrl", "root.crl")
    if root == "system":
        context.load_default_certs()
    elif files.exists(root):
        with files.joined(root, revoked if files.exists(revoked) else None) as trusted:
            context.load_verify_locations(trusted, options.get("sslcrldir"))
        if files.exists(revoked) or "sslcrldir" in options:
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    elif mode.startswith("verify"):
        raise UserError(f"sslmode={mode} needs a root certificate; name an existing file, or system, in sslrootcert")
    else:
        context.verify_mode = ssl.CERT_NONE


def _load_identity(context: ssl.SSLContext, options: Mapping[str, str], files: PemFiles) -> bool:
    certificate, key = _path(options, "sslcert", "postgresql.crt"), _path(options, "sslkey", "postgresql.key")
    if options.get("sslcertmode") == "disable" or not files.exists(certificate):
        return False
    with files.joined(certificate) as chain, files.joined(key) as secret:
        context.load_cert_chain(chain, secret, options.get("sslpassword", ""))
    return True


def _path(options: Mapping[str, str], option: str, default: str) -> str:
    return options.get(option) or os.path.expanduser(f"~/.postgresql/{default}")  # noqa: PTH111  (Path's may raise)
