"""One request to an OpenAI-compatible embeddings endpoint, with its retries."""

import os
import re
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Annotated

import httpx2
import tenacity
from pydantic import BaseModel, Field, ValidationError

from weproxy.index.threads import SearchCancelled
from weproxy.kernels.jit import Floats
from weproxy.models.model import ModelError, RefusedText, UnusableModel, units_of
from weproxy.models.settings import ModelSettings

_TRIES = 3  # as in OpenAI's own client. A rate limit is waited out for as long as the timeout allows.
_BACK_OFF = tenacity.wait_exponential(multiplier=0.25, max=8) + tenacity.wait_random(0, 0.25)
_REPLY_BYTES = 1 << 20  # for each text
_TOO_LONG = re.compile(rb"too large to process|larger than the max context")  # llama.cpp says so with status 500


class _Embedding(BaseModel):
    index: int | None = None  # some servers leave out a 0
    embedding: Annotated[list[Annotated[float, Field(gt=-1e38, lt=1e38, allow_inf_nan=False)]], Field(min_length=1)]


class _Reply(BaseModel):
    data: list[_Embedding]


class _Transient(ModelError):
    """Another try may succeed."""

    wait = 0.0  # what the endpoint asks for
    is_rate_limit = False


class EndpointClient:
    def __init__(self, name: str, settings: ModelSettings) -> None:
        self._name, self._settings, self._key = name, settings, _key(settings)
        base = httpx2.URL(str(settings.url))
        self._url = base.copy_with(path=base.path.rstrip("/") + "/embeddings")
        # Texts and key go to that URL alone: no redirect, and no proxy or login from the environment.
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._http = httpx2.Client(headers=headers, follow_redirects=False, trust_env=False)
        weakref.finalize(self, self._http.close)

    def request(self, texts: Sequence[str], cancelled: threading.Event) -> Floats:
        """Unit vectors, within the timeout."""
        deadline = time.monotonic() + self._settings.timeout

        def sleep(seconds: float) -> None:
            if cancelled.wait(seconds):
                raise SearchCancelled

        sleep(0)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Transient),
            wait=lambda state: max(_BACK_OFF(state), _failure(state).wait),
            stop=lambda state: (
                time.monotonic() + state.upcoming_sleep >= deadline
                or (state.attempt_number >= _TRIES and not _failure(state).is_rate_limit)
            ),
            sleep=sleep,
            reraise=True,
        )
        return self._vectors(retrying(self._post, texts, deadline), len(texts))

    def error(self, complaint: str, detail: object = "", kind: type[ModelError] = ModelError) -> ModelError:
        logged = str(detail).replace(self._key, "***") if self._key else str(detail)
        return kind(f'the endpoint of model "{self._name}" {complaint}', f"{self._url.netloc.decode()}: {logged[:500]}")

    def _post(self, texts: Sequence[str], deadline: float) -> bytes:
        # Not base64, which some compatible servers refuse or ignore.
        request: dict[str, object] = {"model": self._settings.model, "input": list(texts), "encoding_format": "float"}
        if self._settings.dimensions:
            request["dimensions"] = self._settings.dimensions
        body = bytearray()
        try:
            with self._http.stream(
                "POST", self._url, json=request, timeout=max(deadline - time.monotonic(), 0.001)
            ) as reply:
                for chunk in reply.iter_bytes():
                    body += chunk
                    if time.monotonic() > deadline:  # the client's own timeout starts anew with each read
                        raise httpx2.ReadTimeout("the reply is not complete")
                    if len(body) > _REPLY_BYTES * len(texts):
                        raise self.error("sends more than embeddings take; check its url")
        except httpx2.TimeoutException as error:
            complaint = f"did not answer in {self._settings.timeout:g} s; check it, raise timeout or lower batch_size"
            raise self.error(complaint, repr(error)) from error
        except httpx2.HTTPError as error:
            raise self.error("cannot be reached; check its url, and that it runs", repr(error), _Transient) from error
        if not reply.is_success:
            raise self._status_error(reply, bytes(body))
        return bytes(body)

    def _status_error(self, reply: httpx2.Response, body: bytes) -> ModelError:
        status, said = reply.status_code, body.decode(errors="replace")
        if status in (401, 403):  # the body may quote a part of the key
            return self.error(f"refuses the key (HTTP {status}); check key or key_variable")
        if status in (400, 413, 422) or (status == 500 and _TOO_LONG.search(body)):
            return self.error(f"refuses a text (HTTP {status})", said, RefusedText)
        if status == 429 and b"insufficient_quota" in body:
            return self.error("says that the quota is used up (HTTP 429); check the account", said)
        if status in (408, 409, 429) or status >= 500:
            trouble = "limits the rate of requests" if status == 429 else "has failed"
            error = self.error(f"{trouble} (HTTP {status}); try again later", said, _Transient)
            assert isinstance(error, _Transient)
            error.wait, error.is_rate_limit = _retry_after(reply.headers), status == 429
            return error
        if 300 <= status < 400:
            return self.error(f"redirects (HTTP {status}); set url to the final address", reply.headers.get("location"))
        return self.error(f"answers HTTP {status}; check model, and url, which usually ends in /v1", said)

    def _vectors(self, body: bytes, count: int) -> Floats:
        complaint = "does not answer with one vector for each text; check that its url is OpenAI-compatible"
        try:
            data = _Reply.model_validate_json(body).data
        except ValidationError as error:
            raise self.error(complaint, error) from error
        rows = {place if item.index is None else item.index: item.embedding for place, item in enumerate(data)}
        widths = {len(vector) for vector in rows.values()}
        if len(data) != count or rows.keys() != set(range(count)) or len(widths) > 1:
            raise self.error(complaint, f"{count} texts got vectors of widths {widths} for {list(rows)}")
        return units_of([rows[row] for row in range(count)])


def _key(settings: ModelSettings) -> str:
    key = settings.key.get_secret_value().strip() if settings.key else ""
    if settings.key_variable is not None and not (key := os.environ.get(settings.key_variable, "").strip()):
        # Not by its name, which may be a key in the wrong setting.
        raise UnusableModel("the environment variable that key_variable names is not set; set it to the key")
    if not (key.isascii() and key.isprintable()):
        raise UnusableModel("its key has characters that HTTP does not allow; check key or key_variable")
    return key


def _failure(state: tenacity.RetryCallState) -> _Transient:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, _Transient)
    return error


def _retry_after(headers: httpx2.Headers) -> float:
    """In seconds."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return float(headers[name]) * unit
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return 0
