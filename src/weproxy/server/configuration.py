"""Settings, worked out as far as all processes share them."""

from dataclasses import dataclass

from weproxy.postgres.upstream import Upstream
from weproxy.server.login import LoginPolicy
from weproxy.server.tls import PemFiles
from weproxy.settings import Settings


@dataclass(frozen=True)
class Configuration:
    settings: Settings
    database: Upstream  # which the mirrors follow
    backend: Upstream  # where clients go
    files: PemFiles

    @classmethod
    def of(cls, settings: Settings) -> "Configuration":
        """Raises a UserError for whatever a worker could not use. It may block on looking up a host."""
        database = Upstream.of(settings.database)
        backend = Upstream.of(settings.database, settings.backend) if settings.backend else database
        configuration = cls(settings, database, backend, PemFiles())
        configuration.policy()
        return configuration

    def policy(self) -> LoginPolicy:
        return LoginPolicy.of(self.settings, self.backend, self.files)
