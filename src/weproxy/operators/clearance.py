"""Whether a client's transaction can use the schema `weproxy`. These requests need no right on it."""

from enum import Enum
from functools import cache

from weproxy.errors import NotAccelerated, Scope
from weproxy.mirror.inventory import Inventory
from weproxy.operators.backend import Backend, Request
from weproxy.schema import release


class Obstacle(Enum):
    NO_SCHEMA = "the schema weproxy is not there, or the role may not use it"
    INSTALLING = "the schema weproxy is being changed"
    OTHER_RELEASE = release.OTHER_RELEASE
    NO_RIGHT = "the role lacks a right on a function or table in the schema weproxy"


async def obstacle_for(backend: Backend, inventory: Inventory, *, waits: bool = False) -> Obstacle | None:
    """If there is none, no command changes the schema until the transaction ends. If it `waits`, none is at it now."""
    if inventory.is_of_another_release:
        return Obstacle.OTHER_RELEASE
    ((name,),) = await backend.fetch(_check(waits, inventory.allows_advisory_locks))
    return [*Obstacle][int.from_bytes(name)] if name else None


async def require_clearance(backend: Backend, inventory: Inventory) -> None:
    if obstacle := await obstacle_for(backend, inventory):
        raise NotAccelerated(obstacle.value, Scope.EXECUTION if obstacle is Obstacle.INSTALLING else Scope.SESSION)


def raising(sqlstate: str, message: str, hint: str) -> Request:
    """The proxy's own errors are raised in Postgres, so that they abort the transaction like any other."""
    fields = {"ERRCODE": sqlstate, "MESSAGE": message} | ({"HINT": hint} if hint else {})
    text = "pg_catalog.convert_from(pg_catalog.decode('{}', 'hex'), 'UTF8')"
    using = ", ".join(f"{name} = {text.format(value.encode().hex())}" for name, value in fields.items())
    return Request.of(f"DO $$ BEGIN RAISE USING {using}; END $$")


@cache
def _check(waits: bool, may_lock: bool) -> Request:
    """Reading pg_namespace makes a long transaction take note of what has changed in the catalog."""
    lock = "pg_advisory_xact_lock_shared({}) IS NULL" if waits else "pg_try_advisory_xact_lock_shared({}) IS FALSE"
    schema = "(SELECT oid FROM pg_catalog.pg_namespace WHERE nspname OPERATOR(pg_catalog.=) 'weproxy')"
    function = _lacks("has_function_privilege(pg_catalog.to_regproc(name), 'EXECUTE')", release.SEARCH_FUNCTIONS)
    relation = _lacks("has_table_privilege(pg_catalog.to_regclass(name), 'SELECT')", release.SEARCH_RELATIONS)
    conditions = {
        Obstacle.NO_SCHEMA: f"pg_catalog.has_schema_privilege({schema}, 'USAGE') IS NOT TRUE",
        Obstacle.INSTALLING: f"pg_catalog.{lock.format(release.INSTALL_LOCK)}" if may_lock else "false",
        Obstacle.OTHER_RELEASE: f"pg_catalog.to_regproc('weproxy.{release.marker()}') IS NULL",
        Obstacle.NO_RIGHT: f"{function} OR {relation}",
    }
    cases = " ".join(f"WHEN {conditions[obstacle]} THEN {number}" for number, obstacle in enumerate(Obstacle))
    return Request.of(f"SELECT CASE {cases} END")


def _lacks(privilege: str, names: tuple[str, ...]) -> str:
    listed = ",".join(f"weproxy.{name}" for name in names)
    each = f"pg_catalog.unnest('{{{listed}}}'::pg_catalog.text[]) name"
    return f"EXISTS (SELECT FROM {each} WHERE pg_catalog.{privilege} IS NOT TRUE)"
