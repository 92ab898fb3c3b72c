"""These tests start neither Postgres nor a proxy."""

from itertools import count

import pytest


@pytest.fixture
def saved(tmp_path):
    numbers = count()

    def save(content):
        path = tmp_path / f"file{next(numbers)}"
        path.write_bytes(content)
        return path

    return save


@pytest.fixture(scope="session")
def cluster():
    pytest.fail("a test that needs Postgres belongs in tests/integration or tests/system")
