"""Serve the console, and keep other sites and other networks out of it."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from weproxy.console.api import Api
from weproxy.console.sessions import ConsoleSessions, Credentials
from weproxy.errors import UserError
from weproxy.peers import Peer
from weproxy.settings import Settings, host_and_port

_STATIC = Path(__file__).with_name("static")
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_HEADERS = {
    # The editor and the charts write styles of their own.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:;"
    " base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Console:
    def __init__(self, settings: Callable[[], Settings], proxy: tuple[str, int], database: str) -> None:
        self.url = ""
        self._settings, self._database, self._sessions = settings, database, ConsoleSessions()
        self._proxy = _reachable(proxy[0]), proxy[1]

    def link_for(self, role: str, password: str) -> str:
        """A link that signs in once. A browser sends what follows the # to nobody."""
        return f"{self.url}#invitation={self._sessions.invite(self._credentials(role, password))}"

    @asynccontextmanager
    async def serving(self, listeners: Sequence[socket.socket]) -> AsyncIterator[None]:
        tls = None if all(ip_address(one.getsockname()[0]).is_loopback for one in listeners) else self._tls()
        address, port = listeners[0].getsockname()[:2]
        host = f"[{host}]" if ":" in (host := _reachable(address)) else host
        self.url = f"{'https' if tls else 'http'}://{host}:{port}/"
        application = web.Application(middlewares=[self._guard], client_max_size=4 << 20)
        application.on_response_prepare.append(_add_headers)
        api = Api(self._sessions, self._credentials)
        application.add_routes(
            [web.get("/", _page), web.static("/static", _STATIC), web.post("/api/{action}", api.handle)]
        )
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1, handler_cancellation=True)
        await runner.setup()
        expiring = asyncio.create_task(self._sessions.expire())
        try:
            for listener in listeners:
                await web.SockSite(runner, listener.dup(), ssl_context=tls).start()
            yield
        finally:
            expiring.cancel()
            await asyncio.wait([expiring])
            await runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        settings, peer = self._settings(), Peer.at(request.remote or "0.0.0.0")
        if not peer.is_allowed_by(settings.allowed_networks):
            raise web.HTTPForbidden(text=f"{peer} is not in weproxy's allowed_networks")
        # Another site can point its own name at this address, and would then count as the same origin.
        host, names = request.headers.get("Host", ""), [*_LOOPBACK_NAMES, *settings.console_hosts]
        names += host_and_port(settings.console or "")[0], urlsplit(self.url).hostname or ""
        if (host.rpartition("]")[0][1:] or host.partition(":")[0]).lower() not in map(str.lower, names):
            raise web.HTTPForbidden(text="The console does not go by this host name. See the setting console_hosts.")
        if request.method == "POST" and request.headers.get("Origin") not in (f"http://{host}", f"https://{host}"):
            raise web.HTTPForbidden(text="This request comes from another site.")
        return await handler(request)

    def _credentials(self, role: str, password: str) -> Credentials:
        return Credentials(*self._proxy, self._database, role, password, not self._settings().trust_clients)

    def _tls(self) -> ssl.SSLContext:
        if (certificate := (settings := self._settings()).tls_certificate) is None:
            raise UserError("the console takes passwords, so it needs a tls_certificate unless it is on 127.0.0.1")
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(certificate, settings.tls_key)
        return context


async def _page(_: web.Request) -> web.FileResponse:
    return web.FileResponse(_STATIC / "index.html")


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _reachable(address: str) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
