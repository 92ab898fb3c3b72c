"""Postgres's authentication requests, and libpq's `require_auth` for them."""

from weproxy.errors import Refusal
from weproxy.protocol.messages import HEADER

OK, CLEAR_PASSWORD, MD5, GSS, GSS_CONTINUE, SSPI, SASL, SASL_CONTINUE, SASL_FINAL = (
    code.to_bytes(4) for code in (0, 3, 5, 7, 8, 9, 10, 11, 12)
)
SCRAM, SCRAM_PLUS, BEARER_TOKEN = b"SCRAM-SHA-256", b"SCRAM-SHA-256-PLUS", b"OAUTHBEARER"
DETAILS = HEADER + 4  # where those of a request start

_METHODS = {CLEAR_PASSWORD: "password", MD5: "md5", GSS: "gss", SSPI: "sspi"}
_MECHANISMS = {SCRAM: "scram-sha-256", SCRAM_PLUS: "scram-sha-256", BEARER_TOKEN: "oauth"}


def code_of(request: bytes) -> bytes:
    return request[HEADER:DETAILS]


def mechanisms_of(request: bytes) -> list[bytes]:
    return [name for name in request[DETAILS:].split(b"\0") if name] if code_of(request) == SASL else []


class Requirement:
    """Follows one login. Each request counts, or a false server could offer SCRAM and then ask for the password."""

    def __init__(self, require_auth: str) -> None:
        """libpq has checked its syntax: a list of methods, of which either all or none have a ! before them."""
        self._text, self._listed = require_auth, require_auth.replace("!", "").split(",")
        self._has_begun = self._is_authenticated = False

    def check(self, request: bytes) -> None:
        code = code_of(request)
        if code == OK:
            methods = [] if self._is_authenticated else ["none"]
        elif self._has_begun and code in (SASL_CONTINUE, SASL_FINAL, GSS_CONTINUE):
            methods = []
            self._is_authenticated |= code == SASL_FINAL
        else:
            methods = [_MECHANISMS.get(name, "unknown") for name in mechanisms_of(request)]
            methods = methods or [_METHODS.get(code, "unknown")]
            self._has_begun = True
            self._is_authenticated = "scram-sha-256" not in methods  # which counts only with the server's own proof
        for method in methods if self._text else ():
            if method == "unknown" or (method in self._listed) == self._text.startswith("!"):
                message = f"weproxy is set to require_auth={self._text}, and Postgres's method for you is {method}"
                raise Refusal("28000", message)
