"""With a pass in its hint, a statement learns which rows have changed though its role may not read the log."""

import secrets
import time
from collections.abc import Mapping
from hashlib import sha256

import psycopg

from weproxy.errors import NotAccelerated
from weproxy.mirror.source import for_clients
from weproxy.postgres.pool import Database, Purpose

_PASS_SECONDS = 5.0  # after which a new plan gets a new one, as a failover or the log's upkeep may have taken it
_SECRET_SECONDS = 600.0  # after which passes have another secret, so that one which has leaked does not last


class Passes:
    """For one space."""

    def __init__(self, space: int, database: Database) -> None:
        self._space, self._database = space, database
        self._secret, self._secret_expires = "", 0.0
        self._pass: Mapping[str, str] = {}
        self._pass_expires = 0.0

    async def issue(self) -> Mapping[str, str]:
        if time.monotonic() > self._pass_expires:
            if time.monotonic() > self._secret_expires:
                self._secret, self._secret_expires = secrets.token_hex(), time.monotonic() + _SECRET_SECONDS
            digest = sha256((secret := self._secret).encode()).hexdigest()
            try:
                async with self._database.transaction(Purpose.UPKEEP) as transaction:
                    token = await transaction.value("SELECT weproxy.record_version($1, $2)::text", self._space, digest)
            except psycopg.Error as error:
                raise NotAccelerated(for_clients(error)) from error
            self._pass, self._pass_expires = {"secret": secret, "token": token}, time.monotonic() + _PASS_SECONDS
        return self._pass
