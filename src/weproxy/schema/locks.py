"""Take strong locks without holding up the database's other users."""

import time
from collections.abc import Callable
from typing import TypeVar

import psycopg

from weproxy.errors import UserError
from weproxy.postgres.upstream import Connection

_Result = TypeVar("_Result")

_LOCK_WAIT_MS, _PAUSE_SECONDS, _PATIENCE_SECONDS = 100, 0.4, 60


class StillLocked(UserError):
    pass


def with_lock_retries(connection: Connection, work: Callable[[], _Result], *, is_dry_run: bool = False) -> _Result:
    """Everyone queues behind a statement that waits for a strong lock. So `work` waits briefly, and is retried."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            with connection.transaction(force_rollback=is_dry_run):
                connection.execute(f"""
                    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
                    SET LOCAL lock_timeout = {_LOCK_WAIT_MS}; SET LOCAL statement_timeout = 0
                """)
                return work()
        except psycopg.errors.LockNotAvailable:
            if time.monotonic() > deadline:
                message = f"other transactions kept the table locked for {_PATIENCE_SECONDS} s; nothing was changed"
                raise StillLocked(message) from None
            time.sleep(_PAUSE_SECONDS)
