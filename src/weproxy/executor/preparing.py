"""Which of the proxy's statements one connection has prepared, and the messages that prepare the others."""

from functools import lru_cache
from typing import NamedTuple

from cachetools import LRUCache

from weproxy.executor.attempts import NOTHING, Messages
from weproxy.executor.exchange import command
from weproxy.executor.stand_in import StandIn
from weproxy.executor.tracker import Tracker
from weproxy.protocol import messages
from weproxy.protocol.messages import PORTAL, STATEMENT, Bind, Parameter, Parse

_MOST_PREPARED = 32  # on one connection
PREFIX = b"weproxy_"  # of the names
REQUIRE_SECRECY = Messages.of(*command(b"SELECT WHERE weproxy.require_secrecy()"))  # it gives no row

_CONFIRMATION = b"weproxy_names"
_CONFIRM = b"SELECT weproxy.refuse_stand_in() WHERE weproxy.resolution($1) OPERATOR(pg_catalog.<>) $2"


class Preparation(NamedTuple):
    name: bytes
    before: Messages  # the statement's Bind
    after: Messages  # its Execute
    mark: object  # it is new whenever the statement is prepared anew


class PreparedStandIns:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._deallocations = tracker, tracker.deallocations
        self._ready = LRUCache[bytes, Preparation | None](_MOST_PREPARED)  # None: it may be gone, or out of date

    def forget(self) -> None:
        """They are prepared again when next needed."""
        for name in list(self._ready):
            self._ready[name] = None

    def prepare(self, stand_in: StandIn, is_named: bool, is_kept: bool) -> Preparation:
        name = stand_in.name if is_named else b""
        return (is_kept and self._find(name)) or self._prepare(
            Parse(name, stand_in.text.encode(stand_in.codec), stand_in.types), is_kept
        )

    def confirm(self, stand_in: StandIn, is_named: bool, is_kept: bool) -> Messages:
        """It fails unless the names in the text still mean what they did when the stand-in was made."""
        name, parameters = _CONFIRMATION if is_named else b"", stand_in.resolution
        if is_kept and self._find(name):
            return _confirming(name, parameters)
        preparation = self._prepare(Parse(name, _CONFIRM, [parameter.type for parameter in parameters]), is_kept)
        return preparation.before.then(_confirming(name, parameters)).then(preparation.after)

    def _find(self, name: bytes) -> Preparation | None:
        if self._deallocations != self._tracker.deallocations:
            self._deallocations = self._tracker.deallocations
            self.forget()
        return self._ready.get(name)

    def _prepare(self, parse: Parse, is_kept: bool) -> Preparation:
        name, mark = parse.name, object()
        closing = Messages.of(messages.close(STATEMENT, name))
        before = closing.then(Messages.of(bytes(parse)))
        if not is_kept:
            return Preparation(name, before, closing, mark)
        if name not in self._ready and len(self._ready) == _MOST_PREPARED:
            before = Messages.of(messages.close(STATEMENT, self._ready.popitem()[0])).then(before)
        self._ready[name] = Preparation(name, NOTHING, NOTHING, mark)
        return Preparation(name, before, NOTHING, mark)


@lru_cache(maxsize=256)
def _confirming(statement: bytes, parameters: tuple[Parameter, ...]) -> Messages:
    binding = Bind(_CONFIRMATION, statement, (), [parameter.value for parameter in parameters], ())
    closing = messages.close(PORTAL, _CONFIRMATION)
    return Messages.of(closing, bytes(binding), messages.execute(_CONFIRMATION), closing)
