"""Follow what a client's statements do to its transaction and its settings, before Postgres has answered them.

It goes by a statement's first words, and whatever it does not recognise leaves the transaction unknown. Within a batch
it can assume that each statement succeeds, as Postgres skips all that follows an error. Past the batch's end it cannot.
"""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from cachetools import LRUCache

from weproxy.executor.requests import ClientRequest
from weproxy.protocol.messages import HEADER, SYNC, split, statement_of
from weproxy.protocol.session import Session

_QUERY, _PARSE, _BIND, _SYNC, _FUNCTION_CALL = b"QPBSF"
_HEAD = 400  # bytes of a statement that are searched
_OPENING = rb"(?:[\s(]|/\*[^*]*\*/)*+"
_NEUTRAL = re.compile(_OPENING + rb"(?:select|insert|update|delete|merge|with|values|set|show)\b")
_BEGINS = re.compile(_OPENING + rb"(?:begin|start\s+transaction)\b")
_NEEDS_A_BLOCK = re.compile(_OPENING + rb"(?:savepoint|release)\b")
_ENDS = re.compile(_OPENING + rb"(?:commit|rollback|end|abort)[\s;]*\Z")
_SERIALIZABLE = re.compile(_OPENING + rb"(?:begin|start|set\s+transaction)\b[^;]*\bserializable\b")
_CHANGES_SETTINGS = re.compile(
    rb"weproxy\.|search_path|set_config|characteristics|_isolation|\b(?:reset|discard|temp|temporary)\b|\bset\s+(?:\w+\s+)?(?:role|auth)"
)


class TransactionState(Enum):
    NONE = auto()
    IMPLICIT = auto()  # that of a pipeline, which ends at Sync and takes no savepoint
    BLOCK = auto()
    UNKNOWN = auto()


class Effect(NamedTuple):
    leaves: TransactionState | None  # if it succeeds; None: as it was
    begins: bool = False
    is_serializable: bool = False
    changes_settings: bool = False
    changes_indexes: bool = False
    deallocates: bool = False


_UNKNOWN = Effect(TransactionState.UNKNOWN)
_BY_STATUS = {b"I": TransactionState.NONE, b"T": TransactionState.BLOCK}


class Tracker:
    def __init__(self, session: Session) -> None:
        self.is_serializable = False  # by the words of a statement in this transaction
        # Counts of the statements that may have...
        self.settings_changes = 0  # changed the role, or a setting that decides about hints
        self.index_changes = 0  # changed enable_indexscan
        self.deallocations = 0  # dropped prepared statements
        self._session, self._transaction = session, TransactionState.UNKNOWN
        self._is_assumed = False  # `_transaction` is wrong if an unanswered statement fails
        self._has_local_changes = True  # which end with the transaction
        self._unnamed, self._named = _UNKNOWN, LRUCache[bytes, Effect](1000)

    def transaction(self) -> TransactionState:
        """The one that the client's next message will find."""
        if self._session.is_settled:
            self._transaction = _BY_STATUS.get(self._session.status, TransactionState.UNKNOWN)
            self._is_assumed = False
        if self._transaction is TransactionState.NONE:
            self.settings_changes += self._has_local_changes
            self._has_local_changes = self.is_serializable = False
        return self._transaction

    def lose_track(self) -> None:
        """Messages have passed unseen, though no named Parse."""
        self._transaction, self._unnamed = TransactionState.UNKNOWN, _UNKNOWN

    def effect_of_bind(self, data: bytes) -> Effect:
        return self._named.get(name, _UNKNOWN) if (name := statement_of(data)) else self._unnamed

    def stays_implicit(self, data: bytes, start: int) -> bool:
        """Whether the rest of the batch is at hand, and would do the same in a block that ends at its Sync."""
        parsed = set()
        for tag, message in split(data[start:]):
            if tag == _PARSE:
                name, effect = _read_parse(message)
                parsed.add(name)
            elif tag == _BIND and statement_of(message) not in parsed:
                effect = self.effect_of_bind(message)
            elif tag in b"BDECH":
                continue
            else:
                return message == SYNC
            if effect.leaves is not None:
                return False
        return False

    def note(self, tag: int, data: bytes) -> None:
        """A Bind counts as its statement's execution. Clients send the Execute right after."""
        before = self.transaction()
        if tag == _PARSE:
            name, effect = _read_parse(data)
            if name:
                self._named[name] = effect
            else:
                self._unnamed = effect
        elif tag == _BIND:
            self._apply(self.effect_of_bind(data))
        elif tag == _QUERY:
            effect = _effect(data[HEADER : min(HEADER + _HEAD, len(data) - 1)])
            is_single = data.find(b";", HEADER) in (-1, len(data) - 2)
            # Postgres 18 takes a Query after an Execute for part of that pipeline, and earlier releases do not.
            is_clear = is_single and not self._session.is_in_pipeline
            self._apply(effect if is_clear else effect._replace(leaves=TransactionState.UNKNOWN))
            if not (effect.begins and before is TransactionState.NONE):  # Npgsql does not wait for its BEGIN
                self._end_batch()
        elif tag == _FUNCTION_CALL:
            self._apply(_UNKNOWN)
        elif tag == _SYNC:
            self._end_batch()

    def note_search(self, request: ClientRequest, writes: bool) -> None:
        """For a request that the plan cache serves. Unless it writes, a rollback could lose only its portal."""
        if request.parse:
            self._unnamed = Effect(None)
        if request.ends_batch:
            self._end_batch()
        elif writes or (request.bind and request.bind.portal):
            self._apply(Effect(None))

    def _end_batch(self) -> None:
        if self._is_assumed:
            self._transaction = TransactionState.UNKNOWN
        elif self._transaction is TransactionState.IMPLICIT:
            self._transaction = TransactionState.NONE

    def _apply(self, effect: Effect) -> None:
        before = self._transaction
        if effect.leaves is None:
            self._transaction = TransactionState.IMPLICIT if before is TransactionState.NONE else before
        else:
            self._transaction, self._is_assumed = effect.leaves, True
        self.is_serializable |= effect.is_serializable
        self._has_local_changes |= effect.changes_settings
        self.settings_changes += effect.changes_settings
        self.index_changes += effect.changes_indexes
        self.deallocations += effect.deallocates


def _read_parse(data: bytes) -> tuple[bytes, Effect]:
    name, _, rest = data[HEADER : HEADER + _HEAD].partition(b"\0")
    return name, _effect(rest.partition(b"\0")[0])


@lru_cache(maxsize=1024)
def _effect(head: bytes) -> Effect:
    head, leaves = head.lower(), None
    if (begins := _BEGINS.match(head) is not None) or _NEEDS_A_BLOCK.match(head):
        leaves = TransactionState.BLOCK
    elif not _NEUTRAL.match(head):
        leaves = TransactionState.NONE if _ENDS.match(head) else TransactionState.UNKNOWN
    changes_indexes, deallocates = b"enable_indexscan" in head, b"deallocate" in head or b"discard" in head
    changes_settings = changes_indexes or _CHANGES_SETTINGS.search(head) is not None
    return Effect(leaves, begins, _SERIALIZABLE.match(head) is not None, changes_settings, changes_indexes, deallocates)
