"""Start a client's login: refuse what would be unsafe through a proxy, and stand in where SCRAM cannot be relayed."""

import asyncio
import os
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path

import scramp

from weproxy.errors import Refusal
from weproxy.settings import Settings
from weproxy.store.upstream import Upstream
from weproxy.wire import messages
from weproxy.wire.dialer import Dialer, Line
from weproxy.wire.legs import Leg
from weproxy.wire.messages import HEADER, ProtocolError
from weproxy.wire.peers import Peer
from weproxy.wire.startup import Startup
from weproxy.wire.tls import OwnCertificate, PemFiles

_OK, _CLEAR_PASSWORD, _SASL, _SASL_CONTINUE, _SASL_FINAL = (code.to_bytes(4) for code in (0, 3, 10, 11, 12))
_SCRAM, _SCRAM_PLUS, _BEARER_TOKEN = b"SCRAM-SHA-256", b"SCRAM-SHA-256-PLUS", b"OAUTHBEARER"
_DETAILS = HEADER + 4  # where those of an authentication request start


@dataclass(frozen=True)
class Gate:
    """The settings, with the files that they name read in."""

    settings: Settings
    dialer: Dialer
    certificate: OwnCertificate | None

    @classmethod
    def of(cls, settings: Settings, backend: Upstream, files: PemFiles) -> "Gate":
        path = settings.tls_certificate
        return cls(
            settings, Dialer(backend, files), OwnCertificate.read(path, settings.tls_key, files) if path else None
        )

    def check_address(self, peer: Peer) -> None:
        if not peer.is_allowed_by(self.settings.allowed_networks):
            raise Refusal("28000", f"{peer} is not in weproxy's allowed_networks")


class Login:
    def __init__(self, gate: Gate, client: Leg, peer: Peer) -> None:
        self._gate, self._client, self._peer = gate, client, peer
        self._is_client_private = bool(client.tls) or peer.is_local

    async def start(self, startup: Startup) -> Line:
        """What remains of the login afterwards can be relayed as it is."""
        gate = self._gate
        if gate.certificate and gate.settings.require_tls and not self._is_client_private:
            raise Refusal("28000", "weproxy requires TLS; connect with sslmode=require or stricter")
        if gate.settings.address_in_application_name:
            startup = startup.naming(str(self._peer))
        answered = await gate.dialer.start(startup.for_postgres())
        line = answered.line
        try:
            self._client.write(startup.negotiation(answered.negotiation))
            line.leg.unread(answered.reply if answered.sqlstate else await self._meet(answered.reply, line))
        except BaseException:
            line.leg.close()
            raise
        return line

    async def _meet(self, request: bytes, line: Line) -> bytes:
        """The message that the client gets in place of Postgres's first."""
        if not request.startswith(b"R"):
            raise ProtocolError("Postgres did not start with an authentication request")
        method = request[HEADER:_DETAILS]
        offered = request[_DETAILS:].split(b"\0") if method == _SASL else []
        must_bind = self._gate.dialer.upstream.options.get("channel_binding") == "require"
        if must_bind and not (line.leg.tls and _SCRAM_PLUS in offered):
            raise Refusal("28000", "weproxy is set to channel_binding=require, and Postgres does not offer it")
        if method == _OK:
            self._check_passwordless(line)
        elif method == _CLEAR_PASSWORD or _BEARER_TOKEN in offered:
            self._check_privacy(line)
        elif _SCRAM_PLUS in offered and (must_bind or self._client.tls):
            return request if self._client.tls and self._shares_certificate(line) else await self._stand_in(line)
        elif _SCRAM_PLUS in offered:  # libpq gives up if it is offered this without TLS
            return messages.message(b"R", _SASL, _SCRAM, b"\0\0")
        return request

    def _check_passwordless(self, line: Line) -> None:
        """Postgres saw the proxy's address, OS user and certificate. That must give the client nothing new."""
        could_connect_alike = self._peer.is_loopback and line.peer.is_loopback and not _has_ident_server()
        shows_certificate = line.leg.tls and self._gate.dialer.tls.shows_certificate
        is_harmless = self._peer.uid == os.geteuid() or (could_connect_alike and not shows_certificate)
        if not is_harmless and not self._gate.settings.trust_clients:
            raise Refusal(
                "28000",
                "Postgres asked for no password, so its rule may be meant for the proxy's address or user and not for"
                " you; require a password in pg_hba.conf, or set trust_clients in weproxy's settings",
            )

    def _check_privacy(self, line: Line) -> None:
        if not self._is_client_private:
            raise Refusal("28000", "this login sends the password itself, so it needs TLS between you and weproxy")
        if not line.leg.tls and not line.peer.is_local:
            raise Refusal("28000", "this login sends the password itself, so it needs TLS between weproxy and Postgres")

    def _shares_certificate(self, line: Line) -> bool:
        """Then the client binds its proof to what Postgres expects."""
        ours, theirs = self._gate.certificate, line.leg.tls
        return bool(ours and theirs and ours.encoded == theirs.getpeercert(binary_form=True))

    async def _stand_in(self, line: Line) -> bytes:
        """SCRAM over TLS is made to fail through a go-between. So ask for the password, and prove it to Postgres."""
        self._check_privacy(line)
        self._client.write(messages.message(b"R", _CLEAR_PASSWORD))
        try:
            reply = await self._client.read_message()
        except ConnectionResetError:
            raise Refusal(
                "28000",
                "the client left when asked for its password: it has none yet, or it sets channel_binding or"
                " require_auth, which can be met only if weproxy has the same certificate as Postgres",
            ) from None
        if not reply.startswith(b"p"):
            raise ProtocolError("expected a password")
        try:
            return await _prove(messages.Reader(reply).string(), line.leg)
        except scramp.ScramException as error:
            raise Refusal("28000", f"weproxy's SCRAM exchange with Postgres failed: {error}") from None


async def _prove(password: bytes, server: Leg) -> bytes:
    """Returns Postgres's verdict: an error, or what follows its own proof."""
    # Postgres ignores this user name.
    scram = scramp.ScramClient([_SCRAM_PLUS.decode()], "-", "", ("tls-server-end-point", server.tls))
    scram.password = _prepared(password)
    first = scram.get_client_first().encode()
    server.write(messages.message(b"p", _SCRAM_PLUS, b"\0", len(first).to_bytes(4), first))
    if (reply := await server.read_message()).startswith(b"E"):
        return reply
    scram.set_server_first(_details(reply, _SASL_CONTINUE))
    server.write(messages.message(b"p", (await asyncio.to_thread(scram.get_client_final)).encode()))
    if (reply := await server.read_message()).startswith(b"E"):
        return reply
    scram.set_server_final(_details(reply, _SASL_FINAL))
    return await server.read_message()


def _prepared(password: bytes) -> bytes:
    """Postgres takes a password that SASLprep rejects, such as one with an emoji, as it is."""
    try:
        return bytes(scramp.utils.saslprep(password.decode()).encode()) or password
    except (UnicodeDecodeError, scramp.ScramException):
        return password


def _details(request: bytes, expected: bytes) -> str:
    if request[:1] + request[HEADER:_DETAILS] != b"R" + expected:
        raise ProtocolError("Postgres broke off the SCRAM exchange")
    return request[_DETAILS:].decode("latin-1")


def _has_ident_server() -> bool:
    """If so, Postgres may have asked it who connects on loopback, and been told of the proxy's user."""
    for table in Path("/proc/net").glob("tcp*"):
        with table.open() as lines:  # listening sockets, of state 0A, come first
            listening = takewhile(lambda fields: fields[3] == "0A", map(str.split, islice(lines, 1, None)))
            if any(int(fields[1][-4:], 16) == 113 for fields in listening):
                return True
    return False
