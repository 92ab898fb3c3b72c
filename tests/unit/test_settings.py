"""The settings, and the connection options among them."""

from pathlib import Path

import psycopg
import pytest

from weproxy.errors import UserError
from weproxy.server.options import options_for_clients, refuse_unhonoured
from weproxy.settings import Settings, read_settings
from weproxy.sql.functions import FUNCTIONS


def test_the_example_settings_are_the_defaults():
    example = Path(__file__).parents[2] / "conf" / "weproxy.toml"
    assert read_settings(example).model_dump() == Settings().model_dump()
    assert all(f"{name} = " in example.read_text() for name in Settings.model_fields)
    with pytest.raises(UserError, match="listen: write HOST:PORT"):
        read_settings(example, listen="6543")


def test_take_over_refuses_an_unknown_name():
    with pytest.raises(UserError, match=r"take_over.*no function 'knnn'") as caught:
        read_settings(None, take_over=["KNN", "knnn"])
    assert str(caught.value).endswith(", ".join(sorted(FUNCTIONS)))


def test_of_the_databases_options_clients_get_only_what_routes_them():
    options = {"options": r"-c role=mirrors endpoint=ep-1 --search_path=a,\ b=c -cwork_mem=5MB"}
    assert options_for_clients(options, None) == options_for_clients(options, "port=6432") == "endpoint=ep-1"


def test_an_option_that_the_proxy_cannot_honour_is_refused():
    known = {option.keyword.decode(): "1" for option in psycopg.pq.Conninfo.get_defaults()}
    refuse_unhonoured(known)
    for name in ("gssencmode", "of_a_later_libpq"):
        with pytest.raises(UserError, match=name):
            refuse_unhonoured(known | {name: "require"})
