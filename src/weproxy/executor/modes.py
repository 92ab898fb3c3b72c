"""What a client can ask of the proxy for a whole session, by a word in the `options` of its startup packet."""

from enum import StrEnum


class SessionMode(StrEnum):
    """The console measures with these. The login is the same in each."""

    BYPASS = "--weproxy.bypass=on"  # every message is only relayed
    UNCOUNTED = "--weproxy.statistics=off"  # its statements are left out of the statistics
