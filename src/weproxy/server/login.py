"""Start a client's login: refuse what would be unsafe through a proxy, and bridge SCRAM where it cannot be relayed."""

import asyncio
import os
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path

import scramp

from weproxy.errors import Refusal
from weproxy.peers import Peer
from weproxy.postgres.upstream import Upstream
from weproxy.protocol import authentication, messages
from weproxy.protocol.authentication import (
    BEARER_TOKEN,
    DETAILS,
    SCRAM,
    SCRAM_PLUS,
    Requirement,
    code_of,
    mechanisms_of,
)
from weproxy.protocol.messages import ProtocolError
from weproxy.server.connector import Connector, FindHost, ServerStream
from weproxy.server.options import options_for_clients
from weproxy.server.startup import Startup
from weproxy.server.streams import Stream
from weproxy.server.tls import OwnCertificate, PemFiles
from weproxy.settings import Settings

_IDENT_PORT = 113

# Postgres takes any scram_iterations, and any salt in a verifier made elsewhere. scramp has no option for either.
scramp.core.IterationCount.MIN_ITERATION_COUNT = scramp.core.Salt.MIN_LENGTH = 1


@dataclass(frozen=True)
class LoginPolicy:
    """The settings, with the files that they name read in."""

    settings: Settings
    connector: Connector
    certificate: OwnCertificate | None
    options: str  # for each client's startup packet

    @classmethod
    def of(cls, settings: Settings, backend: Upstream, files: PemFiles) -> "LoginPolicy":
        path = settings.tls_certificate
        certificate = OwnCertificate.read(path, settings.tls_key, files) if path else None
        return cls(
            settings, Connector(backend, files), certificate, options_for_clients(backend.options, settings.backend)
        )

    def check_address(self, peer: Peer) -> None:
        if not peer.is_allowed_by(self.settings.allowed_networks):
            raise Refusal("28000", f"{peer} is not in weproxy's allowed_networks")


class Login:
    def __init__(self, policy: LoginPolicy, client: Stream, peer: Peer, find_host: FindHost) -> None:
        self._policy, self._client, self._peer, self._find_host = policy, client, peer, find_host
        self._is_client_private = bool(client.tls) or peer.is_local
        self.requirement = Requirement(policy.connector.upstream.options.get("require_auth", ""))

    async def start(self, startup: Startup) -> ServerStream:
        """Connect to Postgres. The rest of the login can be relayed as it is, while `requirement` checks it."""
        policy = self._policy
        if policy.certificate and policy.settings.require_tls and not self._is_client_private:
            raise Refusal("28000", "weproxy requires TLS; connect with sslmode=require or stricter")
        if policy.settings.address_in_application_name:
            startup = startup.with_client_address(str(self._peer))
        packet = startup.without_modes().with_options(policy.options).for_postgres()
        response = await policy.connector.start(packet, self._find_host)
        server = response.server
        try:
            self._client.write(startup.negotiation(response.negotiation))
            server.stream.unread(
                response.reply if response.sqlstate else await self._adapt_request(response.reply, server)
            )
        except BaseException:
            server.stream.close()
            raise
        return server

    async def _adapt_request(self, request: bytes, server: ServerStream) -> bytes:
        """The message that the client gets in place of Postgres's first."""
        if not request.startswith(b"R"):
            raise ProtocolError("Postgres did not start with an authentication request")
        self.requirement.check(request)
        method, offered = code_of(request), mechanisms_of(request)
        must_bind = self._policy.connector.upstream.options.get("channel_binding") == "require"
        if must_bind and not (server.stream.tls and SCRAM_PLUS in offered):
            raise Refusal("28000", "weproxy is set to channel_binding=require, and Postgres does not offer it")
        if method == authentication.OK:
            self._check_passwordless(server)
        elif method == authentication.CLEAR_PASSWORD or BEARER_TOKEN in offered:
            self._check_privacy(server)
        elif SCRAM_PLUS in offered and (must_bind or self._client.tls):
            return (
                request if self._client.tls and self._shares_certificate(server) else await self._bridge_scram(server)
            )
        elif SCRAM_PLUS in offered:  # libpq gives up if it is offered this without TLS
            return messages.message(b"R", authentication.SASL, SCRAM, b"\0\0")
        return request

    def _check_passwordless(self, server: ServerStream) -> None:
        """Postgres saw the proxy's address, OS user and certificate. That must give the client nothing new."""
        could_connect_alike = self._peer.is_loopback and server.peer.is_loopback and not _has_ident_server()
        shows_certificate = server.stream.tls and self._policy.connector.tls.shows_certificate
        is_harmless = self._peer.uid == os.geteuid() or (could_connect_alike and not shows_certificate)
        if not is_harmless and not self._policy.settings.trust_clients:
            raise Refusal(
                "28000",
                "Postgres asked for no password, so its rule may be meant for the proxy's address or user and not for"
                " you; require a password in pg_hba.conf, or set trust_clients in weproxy's settings",
            )

    def _check_privacy(self, server: ServerStream) -> None:
        if not self._is_client_private:
            raise Refusal("28000", "this login sends the password itself, so it needs TLS between you and weproxy")
        if not server.stream.tls and not server.peer.is_local:
            raise Refusal("28000", "this login sends the password itself, so it needs TLS between weproxy and Postgres")

    def _shares_certificate(self, server: ServerStream) -> bool:
        """With the same certificate on both, the client binds its SCRAM proof to what Postgres expects."""
        ours, theirs = self._policy.certificate, server.stream.tls
        return bool(ours and theirs and ours.encoded == theirs.getpeercert(binary_form=True))

    async def _bridge_scram(self, server: ServerStream) -> bytes:
        """SCRAM over TLS is made to fail through a go-between. So ask for the password, and prove it to Postgres."""
        self._check_privacy(server)
        self._client.write(messages.message(b"R", authentication.CLEAR_PASSWORD))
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
            return await _prove(messages.Reader(reply).string(), server.stream, self.requirement)
        except scramp.ScramException as error:
            raise Refusal("28000", f"weproxy's SCRAM exchange with Postgres failed: {error}") from None


async def _prove(password: bytes, server: Stream, requirement: Requirement) -> bytes:
    """Returns Postgres's verdict: an error, or what follows its own proof."""
    # Postgres ignores this user name.
    scram = scramp.ScramClient([SCRAM_PLUS.decode()], "-", "", ("tls-server-end-point", server.tls))
    scram.password = _prepared(password)
    first = scram.get_client_first().encode()
    server.write(messages.message(b"p", SCRAM_PLUS, b"\0", len(first).to_bytes(4), first))
    if (reply := await server.read_message()).startswith(b"E"):
        return reply
    scram.set_server_first(_details(reply, authentication.SASL_CONTINUE))
    server.write(messages.message(b"p", (await asyncio.to_thread(scram.get_client_final)).encode()))
    if (reply := await server.read_message()).startswith(b"E"):
        return reply
    scram.set_server_final(_details(reply, authentication.SASL_FINAL))
    requirement.check(reply)
    return await server.read_message()


def _prepared(password: bytes) -> bytes:
    """Postgres takes a password that SASLprep rejects, such as one with an emoji, as it is."""
    try:
        return bytes(scramp.utils.saslprep(password.decode()).encode()) or password
    except (UnicodeDecodeError, scramp.ScramException):
        return password


def _details(request: bytes, expected: bytes) -> str:
    if request[:1] + code_of(request) != b"R" + expected:
        raise ProtocolError("Postgres broke off the SCRAM exchange")
    return request[DETAILS:].decode("latin-1")


def _has_ident_server() -> bool:
    """Postgres may have asked an ident server who connects on loopback, and been told of the proxy's user."""
    for table in Path("/proc/net").glob("tcp*"):
        with table.open() as lines:  # listening sockets, of state 0A, come first
            listening = takewhile(lambda fields: fields[3] == "0A", map(str.split, islice(lines, 1, None)))
            if any(int(fields[1][-4:], 16) == _IDENT_PORT for fields in listening):
                return True
    return False
