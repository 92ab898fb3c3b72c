"""Faults that a test cannot bring about from outside: `rig.proxy(..., inject=[stall_copies])`.

Each process of that proxy calls the listed functions at start-up. `functools.partial` gives them arguments. Only this
module names the internals that they replace. If one is gone, the process exits and the rig fails the test.
"""

import asyncio
import json
import os
import pickle
import pkgutil
import sys
import time
from ipaddress import ip_address
from operator import attrgetter
from pathlib import Path

APPLIED, FAILED = "injections applied", "an injection failed"  # events in the proxy's log
REMOTE, REMOTE_APPEARS_AS = "127.0.0.2", "192.0.2.7"
BREAKABLE = {
    "reading statements": "executor.reading.read_statements",
    "parsing a query": "executor.reading.parse_query",
    "spotting a distance": "executor.reading.has_distance",
    "reading the catalog": "operators.describing.read_catalog",
    "staging calls": "operators.words.binding._stages",
    "writing probes": "operators.words.binding.write_probes",
    "starting a hint": "operators.words.operator.WordOperator.__init__",
    "reading arguments": "operators.words.operator.read_constants",
    "searching words": "operators.words.answers.WordSearch.answer",
    "starting a pgvector search": "operators.pgvector.operator.TopKOperator.__init__",
    "writing a hint": "operators.hint.Hint.message",
    "writing a stand-in": "executor.caching.write_stand_in",
    "summarizing a plan": "planner.plans.Plan.summarize",
}
CACHED_PLACES = ("searching words", "writing a hint", "summarizing a plan")
_VARIABLE = "WEPROXY_TEST_INJECTIONS"


def stall_copies(seconds=600):
    """Each batch of a table's rows takes so long to reach its mirror."""
    replace("mirror.segment.SegmentWriter.add", lambda *_: time.sleep(seconds))


def run_before_the_first_copy(url, sql):
    """After the copy has taken its snapshot."""

    def run_and_clear(folder):
        with psycopg.connect(url) as connection:
            connection.execute(sql)
        clear(folder)

    import psycopg

    clear = replace("mirror.base.BaseFolder.clear", run_and_clear)


def confirm_plans_every(seconds):
    replace("executor.plan_cache._CONFIRMED_SECONDS", seconds)


def keep_sets_again_soon():
    replace("operators.pgvector.filters._REFETCH_SECONDS", 1)
    replace("mirror.follower._CHURN_SECONDS", 1)


def cancel_savepoint_of_fetch():
    cancel = _find("executor.exchange.command")(b"DO $$ BEGIN RAISE query_canceled; END $$")
    replace("executor.isolated.SAVEPOINT", _find("executor.attempts.Messages").of(*cancel))


def ignore_changes_of_roles():
    replace("mirror.inventory._RULES_AND_ROLES", "SELECT version, false FROM weproxy.rules_seen")


def index_small_tables():
    """The proxy builds and prefers its own index, as it would for a table a thousand times the size."""
    replace("mirror.index_keeper.FEWEST_INDEXED", 1000)
    replace("mirror.index_keeper._REST", 0)  # the first training may have compiled its kernels
    replace("planner.nearest._WORTH_AN_INDEX_SECONDS", 0)
    replace("planner.nearest.ABOUT_AS_FAST", 0)
    exact_cost = replace("planner.searches.exact_cost", lambda queries, rows, k: exact_cost(queries, 1000 * rows, k))


def limit_memory(size):
    replace("machine.memory_limit", lambda: size)


def never_finish_a_mirror():
    replace("mirror.segment.SegmentWriter.finish", lambda *_: time.sleep(600))


def fill_the_disk(while_exists):
    def open_full(path, *rest, **options):
        is_full = path.suffix == ".draft" and while_exists.exists()
        return real(Path("/dev/full"), "r+b") if is_full else real(path, *rest, **options)

    real, Path.open = Path.open, open_full


def hold_the_encoding_of_bits(while_exists):
    def held(*arguments):
        while while_exists.exists():
            time.sleep(0.01)
        return encode(*arguments)

    encode = replace("index.signed.BitsIndex.encode", held)


def delay_hints():
    """By a moment, or for good if the statement has the word `endless`."""

    async def delayed(operator, arguments):
        await asyncio.sleep(600 if "endless" in _statement_of(operator) else 0.25)
        return await run(operator, arguments)

    run = replace("operators.words.operator.WordOperator.run", delayed)


def prolong_batches():
    """A search for more than one word keeps the kernels busy for longer than a test may take."""

    def repeated(search, asked):
        for _ in range(10_000 if asked[1:] else 1):
            result = answer(search, asked)
        return result

    answer = replace("operators.words.answers.WordSearch.answer", repeated)


def delay_cancel_requests():
    async def delayed(*arguments):
        await asyncio.sleep(0.3)
        await cancel(*arguments)

    cancel = replace("server.connector.Connector.cancel", delayed)


def shorten_the_grace_after_a_hang_up():
    replace("server.hang_up._GRACE_SECONDS", 0.2)


def shorten_the_wait_for_workers():
    replace("server.worker_pool._ANSWER_SECONDS", 1)


def make_a_peer_remote():
    """A connection with REMOTE at either end seems to lead to another machine."""

    def peer_of(connection):
        is_remote = REMOTE in str((connection.getsockname(), connection.getpeername()))
        return peer(ip_address(REMOTE_APPEARS_AS)) if is_remote else real(connection)

    peer, real = _find("peers.Peer"), replace("peers.Peer.of", peer_of)


def move_the_ident_port(port):
    """A listener on the real one would have other tests' proxies refuse their clients."""
    assert replace("server.login._IDENT_PORT", port) == 113


def drop_the_best_of_each_shortlist():
    shortlist = replace(
        "operators.pgvector.shortlists.Shortlister._shortlist",
        lambda self, keys, scores, lengths, *rest: shortlist(self, keys[1:], scores[1:], lengths[1:], *rest),
    )


def plant_bugs():
    """A statement with the word `in_rewriter`, `in_search` or `in_relay` meets a ZeroDivisionError there."""

    def plant(name, is_triggered):
        real = replace(name, lambda *arguments: 1 / 0 if is_triggered(*arguments) else real(*arguments))

    plant("operators.words.statement.bind", lambda query, *_: "in_rewriter" in _read(query, "shape"))
    plant("operators.words.operator.WordOperator.run", lambda operator, _: "in_search" in _statement_of(operator))
    plant("executor.interceptor.Interceptor.ignores", lambda _, data: b"in_relay" in data)


def break_on_demand(switch):
    """While the file `switch` holds `PLACE: bug` or `PLACE: cancelled`, that place of BREAKABLE raises."""

    def make_breakable(place, name):
        def breakable(*arguments, **options):
            broken, _, fault = switch.read_text().partition(": ")
            if broken == place:
                raise {"bug": ZeroDivisionError, "cancelled": asyncio.CancelledError}[fault]
            return real(*arguments, **options)

        real = replace(name, breakable)

    def find_unless_broken(*arguments):  # a cached plan would skip most of the places
        return find(*arguments) if switch.read_text().startswith(CACHED_PLACES) else ()

    find = replace("executor.plan_cache.SessionPlans.find", find_unless_broken)

    replace("operators.words.binding._LONGEST_CACHED", 0)  # a cached binding would skip the broken place
    for place, name in BREAKABLE.items():
        make_breakable(place, name)


def replace(name, value):
    """Set an attribute that exists, by its dotted name below `weproxy`. Returns the old value."""
    old = _find(name)
    owner, _, attribute = name.rpartition(".")
    setattr(_find(owner), attribute, value)
    return old


def environment_for(injections):
    """The variables that make a process, and those that it starts, apply these functions."""
    here = Path(__file__).parent
    path = [str(here / "startup"), os.environ.get("PYTHONPATH"), str(here.parents[1])]
    return {_VARIABLE: pickle.dumps(injections).hex(), "PYTHONPATH": os.pathsep.join(filter(None, path))}


def apply_from_environment():
    try:
        for injection in pickle.loads(bytes.fromhex(os.environ[_VARIABLE])):
            injection()
    except Exception as error:  # Python would report it and start all the same
        _fail(repr(error))
    _log(APPLIED)


def _statement_of(operator):
    return _read(operator, "_bound.statement.text")


def _find(name):
    try:
        return pkgutil.resolve_name(f"weproxy.{name}")
    except AttributeError:
        _fail(f"weproxy.{name} does not exist")


def _read(instance, attribute):
    try:
        return attrgetter(attribute)(instance)
    except AttributeError:
        _fail(f"{type(instance).__name__}.{attribute} does not exist")


def _fail(reason):
    """An exception would not do, as the proxy survives those by design."""
    _log(FAILED, reason=f"{reason}; update tests/support/injections.py")
    os._exit(1)


def _log(event, **fields):
    sys.stderr.write(json.dumps({"event": event, **fields}) + "\n")
    sys.stderr.flush()
