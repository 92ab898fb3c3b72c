"""What the libpq options in the settings mean for clients' connections to Postgres, which the proxy opens itself."""

import re
from collections.abc import Mapping

from psycopg import pq
from psycopg.conninfo import conninfo_to_dict

from weproxy.errors import UserError

_HONOURED = {
    *("service", "host", "hostaddr", "port", "dbname", "connect_timeout", "options", "requirepeer", "require_auth"),
    *("target_session_attrs", "load_balance_hosts", "channel_binding", "gssencmode", "sslmode", "sslnegotiation"),
    *("sslcert", "sslkey", "sslcertmode", "sslpassword", "sslrootcert", "sslcrl", "sslcrldir", "sslsni"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version"),
}
# A client chooses these for itself, or they only tune a connection.
_FOR_OWN_CONNECTIONS = {
    *("user", "password", "passfile", "client_encoding", "application_name", "fallback_application_name"),
    *("replication", "min_protocol_version", "max_protocol_version", "scram_client_key", "scram_server_key"),
    *("oauth_issuer", "oauth_client_id", "oauth_client_secret", "oauth_scope", "krbsrvname", "gsslib", "gssdelegation"),
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout"),
    *("sslcompression", "sslkeylogfile"),
}
_SWITCH_OR_WORD = re.compile(r"(?:-c\s+)?(?:\\.|\S)+")


def refuse_unhonoured(options: Mapping[str, str]) -> None:
    """An option of a later libpq may be meant to protect the connection, so it is not passed over."""
    if options.get("gssencmode") == "require":
        raise UserError("gssencmode=require is not supported; use sslmode")
    defaults = {option.keyword.decode(): (option.compiled or b"").decode() for option in pq.Conninfo.get_defaults()}
    for name in sorted(options.keys() - _HONOURED - _FOR_OWN_CONNECTIONS):
        if options[name] != defaults.get(name):
            raise UserError(
                f"weproxy cannot apply {name} to its clients' connections; take it out of the database's address,"
                f" or set backend = \"{name}=''\" to keep it for the proxy's own"
            )


def options_for_clients(options: Mapping[str, str], backend: str | None) -> str:
    """Clients get all of `backend`'s `options`, but of `database`'s only a word such as endpoint=NAME.

    The switches of `database` are for the proxy's own login. Postgres would refuse a word that is no switch, so such a
    word is for a router in between, which clients must pass too.
    """
    words = _SWITCH_OR_WORD.findall(options.get("options", ""))
    is_for_clients = "options" in conninfo_to_dict(backend or "")
    return " ".join(word for word in words if is_for_clients or re.match(r"\w+=", word))
