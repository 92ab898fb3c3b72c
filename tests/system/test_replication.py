"""Base backups and logical replication pass through the proxy."""

import subprocess

import pytest

from tests.support import rig
from tests.support.helpers import Client
from tests.support.rig import wait_until


@pytest.fixture(scope="module")
def replicating(load, tmp_path_factory):
    """A cluster that allows logical decoding, and a proxy for it."""
    with rig.postgres(fsync="off", wal_level="logical") as cluster:
        load(cluster.url(), "tiny", ["dog", "cat"], [[1, 0], [1, 1]])
        with rig.proxy(cluster.url(), tmp_path_factory.mktemp("cache")) as proxy:

            def run(program, *arguments):
                result = subprocess.run([cluster.programs / program, *arguments], capture_output=True, timeout=60)
                assert result.returncode == 0, result.stderr.decode()
                return result.stdout.decode()

            yield proxy, run
            proxy.assert_no_traceback()


def test_a_base_backup_with_its_streamed_log_is_whole(replicating, tmp_path):
    proxy, run = replicating
    run("pg_basebackup", "-d", proxy.url, "-D", tmp_path, "--wal-method=stream", "--checkpoint=fast", "--no-sync")
    assert "successfully verified" in run("pg_verifybackup", tmp_path)


def test_logical_replication_streams_changes_and_takes_feedback(replicating):
    proxy, run = replicating
    receive = ["pg_recvlogical", "-d", proxy.url, "--slot=changes", "--no-loop"]
    run(*receive, "--create-slot", "--plugin=test_decoding")
    with Client(proxy.url) as client:
        start = client.value("SELECT pg_current_wal_insert_lsn()")
        client.execute("CREATE TABLE found AS SELECT word FROM knn('dog', 1)")
        end = client.value("SELECT pg_current_wal_lsn()")
        assert "INSERT: word[text]:'cat'" in run(*receive, "--start", f"--endpos={end}", "--file=-")
        wait_until(lambda: client.value("SELECT confirmed_flush_lsn > %s::pg_lsn FROM pg_replication_slots", [start]))
