"""An injection that has lost its target fails its test, which could otherwise pass without the fault."""

from functools import partial

import pytest

from tests.support import injections, rig

pytestmark = pytest.mark.newest_postgres_only


@pytest.mark.parametrize("name", ["server.NO_SUCH_TIMER", "no_such_module.TIMER"])
def test_a_missing_target_keeps_the_proxy_from_starting(new_database, tmp_path, name):
    stale = partial(injections.replace, name, 1)
    with (
        pytest.raises(AssertionError, match=f"weproxy.{name} does not exist; update"),
        rig.proxy(new_database(), tmp_path, inject=[stale]),
    ):
        pytest.fail("it started")
