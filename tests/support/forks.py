"""A storm during which Postgres's history forks, so that transaction ids come round again."""

import os
import signal
import time
from contextlib import ExitStack, closing
from itertools import cycle, islice

from psycopg.conninfo import make_conninfo

from tests.support import rig, storm
from tests.support.helpers import Client
from weproxy.demo.cluster import free_port

SETTINGS = {"fsync": "off", "synchronous_commit": "off"}
WORKERS = 3
POLLS_SECONDS = 1.5  # by then, the mirrors have followed what is about to be lost


class Servers:
    """One primary at a time, on either of two ports. Each kind of fork calls `go_on` for the work that it loses."""

    def __init__(self):
        self._ports = [free_port(), free_port()]
        self._files, self._process = ExitStack(), ExitStack()
        self.primary = self._files.enter_context(rig.stopped_postgres())
        self._start(self.primary, self._ports[0], self._process)
        ports = ",".join(map(str, self._ports))
        self.url = make_conninfo(
            self.primary.url(), host="127.0.0.1,127.0.0.1", port=ports, target_session_attrs="read-write"
        )

    def failover(self, go_on):
        with ExitStack() as files, ExitStack() as process:
            replica = files.enter_context(rig.stopped_copy(self.primary, "-R"))
            self._start(replica, self._ports[1], process)
            rig.stop_replicating(replica)
            self._lose(go_on)
            self._files.close()
            self.primary, self._files, self._process = replica, files.pop_all(), process.pop_all()
        self._ports.reverse()
        rig.promote(replica)

    def clone(self, go_on):
        with ExitStack() as files:
            clone = files.enter_context(rig.stopped_copy(self.primary))
            self._lose(go_on)
            self._files.close()
            self.primary, self._files = clone, files.pop_all()
        self._start(clone, self._ports[0], self._process)

    def crash(self, go_on):
        """The WAL writer falls behind first, as under a slow disk."""
        with Client(self.url) as admin:
            wal_writer = admin.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")
            is_asleep = "SELECT FROM pg_stat_activity WHERE pid = %s AND wait_event = 'WalWriterMain'"
            os.kill(wal_writer, signal.SIGSTOP)
            while not admin.rows(is_asleep, [wal_writer]):  # else it may hold a lock that all writers need
                os.kill(wal_writer, signal.SIGCONT)
                time.sleep(0.01)
                os.kill(wal_writer, signal.SIGSTOP)
        try:
            go_on()
        finally:
            os.kill(wal_writer, signal.SIGKILL)
        self._lose(lambda: None)
        self._start(self.primary, self._ports[0], self._process)

    def close(self):
        self._process.close()
        self._files.close()

    def _lose(self, go_on):
        go_on()
        rig.crash(self.primary)
        self._process.close()

    @staticmethod
    def _start(cluster, port, stack):
        stack.enter_context(cluster.running(port, **SETTINGS))


def run_storm(words, vectors, cache, forks):
    """Two proxies share a cache. Returns the storm, whose counts have the forks that lost commits, by kind."""
    weather = storm.Storm(vectors, cache)
    with closing(Servers()) as servers, ExitStack() as stack:
        with Client(servers.url) as admin:
            admin.execute("CREATE EXTENSION vector; CREATE TABLE marks (fork int)")
        storm.prepare(servers.url, words, vectors)
        with Client(servers.url) as admin:
            admin.execute("CHECKPOINT")
        proxies = [stack.enter_context(weather.proxy(servers.url, 0, workers=WORKERS)) for _ in range(2)]
        urls = [proxy.url for proxy in proxies]

        def go_on():
            weather.await_more("written", 30)
            time.sleep(POLLS_SECONDS)
            with Client(servers.url) as admin:
                admin.execute("INSERT INTO marks VALUES (%s)", [number])

        with weather.raging(urls, [servers.url, urls[0]]):
            for number, fork in enumerate(islice(cycle([servers.failover, servers.crash, servers.clone]), forks)):
                fork(go_on)
                with Client(servers.url) as admin:
                    weather.counts[fork.__name__] += not admin.rows("SELECT FROM marks WHERE fork = %s", [number])
                weather.await_more("compared", 150)
        for proxy in proxies:
            weather.count_accelerated(proxy)
    return weather
