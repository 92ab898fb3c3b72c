"""The requests that the page makes. Each is a POST of JSON."""

import asyncio
import secrets
import threading
from collections.abc import Awaitable, Callable
from decimal import Decimal
from functools import partial
from typing import Annotated, Any

import orjson
import psycopg
from aiohttp import web
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from weproxy.console import catalog, comparing, maps, running, status
from weproxy.console.executing import Failure
from weproxy.console.sessions import ConsoleSession, ConsoleSessions, Credentials, LoginRefused
from weproxy.console.tuning import RunSettings
from weproxy.context.advice import examining, writing
from weproxy.errors import UserError
from weproxy.executor.modes import SessionMode
from weproxy.postgres.upstream import Connection
from weproxy.settings import validated

_ENDED = "Your session has ended. Sign in again."


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it cannot hold a NUL character")
    return text


Text = Annotated[str, AfterValidator(_without_nul)]


class ApiRequest(BaseModel):
    """The body of any request. Each action reads the fields that it needs."""

    model_config = ConfigDict(extra="forbid")

    job: str = Field(default_factory=secrets.token_hex)  # by which to cancel it
    role: Text = ""
    password: Text = ""
    invitation: str = ""
    sql: Text = ""
    settings: RunSettings = RunSettings()
    may_write: bool = False
    words: list[Text] = Field(default=[""], min_length=1, max_length=3)
    context: Text = "default"
    column: Text = ""


class Api:
    def __init__(self, sessions: ConsoleSessions, credentials_for: Callable[[str, str], Credentials]) -> None:
        self._sessions, self._credentials_for = sessions, credentials_for
        self._advising = threading.Lock()  # the advisor takes a few hundred megabytes

    async def handle(self, request: web.Request) -> web.Response:
        action, token = request.match_info["action"], request.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            body = validated(ApiRequest, orjson.loads(await request.read()), "the request")
            if action == "sign-in":
                return _reply(await self._sign_in(body, token))
            if (session := self._sessions.find(token)) is None:
                return _reply({"error": Failure(_ENDED)}, 401)
            try:
                return _reply(await self._answer(action, body, session, token))
            except LoginRefused as refusal:
                await self._sessions.end(token)
                return _reply({"error": Failure(_ENDED, f"Postgres no longer accepts its login: {refusal}")}, 401)
        except orjson.JSONDecodeError as error:
            return _reply({"error": Failure(str(error))}, 400)
        except (UserError, psycopg.Error) as error:
            return _reply({"error": Failure.of(error)}, 400)

    async def _sign_in(self, body: ApiRequest, replaced: str) -> dict[str, str]:
        """A browser keeps one token, so nobody could sign out of the session that this one replaces."""
        if not body.invitation and not body.role:  # libpq would take the proxy's own
            raise UserError("Give a role.")
        credentials = (
            self._sessions.invited(body.invitation)
            if body.invitation
            else self._credentials_for(body.role, body.password)
        )
        token = await self._sessions.start(credentials)
        await self._sessions.end(replaced)
        return {"token": token, "role": credentials.role, "database": credentials.database}

    async def _answer(self, action: str, body: ApiRequest, session: ConsoleSession, token: str) -> Any:
        run: Callable[..., Awaitable[Any]] = partial(session.run, body.job)
        match action:
            case "sign-out":
                return await self._sessions.end(token)
            case "cancel":
                return session.cancel(body.job)
            case "catalog":
                return await run(catalog.read)
            case "status":
                return await run(status.read)
            case "tuned":
                return await asyncio.to_thread(running.tuned_text, body.sql, body.settings)
            case "run":
                is_stopped = partial(session.is_stopped, body.job)
                return await run(
                    lambda connection: running.run(connection, body.sql, body.settings, body.may_write, is_stopped),
                    is_reusable=not body.may_write,
                )
            case "compare":
                compare = partial(comparing.compare, text=body.sql, settings=body.settings)
                return await run(compare, SessionMode.UNCOUNTED, SessionMode.BYPASS)
            case "map" if len(body.words) != 2:
                return await run(partial(maps.draw, words=body.words, context=body.context), SessionMode.UNCOUNTED)
            case "advise":
                return await run(partial(self._advise, column=body.column), SessionMode.UNCOUNTED)
        raise web.HTTPNotFound

    def _advise(self, connection: Connection, column: str) -> dict[str, Any]:
        if not self._advising.acquire(timeout=5):
            raise UserError("The advisor is examining another column. Try again in a moment.")
        try:
            advice = examining.advise(connection, column)
        finally:
            self._advising.release()
        return {"advice": advice, "sections": writing.findings(advice), "rule": writing.rule_file(advice)}


def _reply(value: Any, code: int = 200) -> web.Response:
    def plain(number: Any) -> float:
        if isinstance(number, Decimal):
            return float(number)
        raise TypeError

    return web.Response(body=orjson.dumps(value, plain), status=code, content_type="application/json")
