"""A stand-in for an OpenAI-compatible embeddings endpoint, on loopback."""

import json
import threading
import zlib
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np


def trigram_vector(text, width=64):
    """Texts that share many runs of three characters are near. Not of unit length."""
    padded = f"  {text.lower()} "
    hashes = np.array([zlib.crc32(padded[start : start + 3].encode()) for start in range(len(padded) - 2)])
    return np.bincount(hashes % width, np.where(hashes >> 31, 1.0, -1.0), width) + 0.01


class Endpoint:
    """A context manager. `embed` takes a text and gives its vector. The switches may be set at any time."""

    def __init__(self, embed=trigram_vector, key=None):
        self.embed = embed
        self.texts = []  # all that were received, in order, whatever the answer
        self.requests = []  # their bodies
        self.headers = []  # and their headers

        self.key = key  # any other gets 401
        self.is_down = False  # hangs up without reading
        self.delay = 0  # seconds before an answer
        self.drip = 0  # seconds between the bytes of its body
        self.statuses = deque()  # the next requests get these: each a status, or (status, headers[, message])
        self.status = None  # and then all get this
        self.refuses = lambda text: False  # a request with such a text gets 400
        self.edit = lambda data: data  # changes a reply's list of embeddings

    def __enter__(self):
        self.closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.endpoint = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path, headers, request):
        """The status, the headers and the body."""
        texts = [request["input"]] if isinstance(request["input"], str) else request["input"]
        self.texts += texts
        self.requests.append(request)
        self.headers.append(headers)
        self.closing.wait(self.delay)
        if path.partition("?")[0] != "/v1/embeddings":
            return _failure(404)
        if self.key and headers["Authorization"] != f"Bearer {self.key}":
            return _failure(401, message=f"Incorrect API key provided: {headers['Authorization']}")
        if status := self.statuses.popleft() if self.statuses else self.status:
            return _failure(*status) if isinstance(status, tuple) else _failure(status)
        if refused := [text for text in texts if not text or self.refuses(text)]:
            return _failure(400, message=f"Invalid input: {refused[0]}")
        vectors = [np.asarray(self.embed(text), float)[: request.get("dimensions")].tolist() for text in texts]
        data = [{"object": "embedding", "index": row, "embedding": vector} for row, vector in enumerate(vectors)]
        return 200, {}, {"object": "list", "model": request["model"], "data": self.edit(data)}


def _failure(status, headers=None, message="The request failed"):
    return status, headers or {}, {"error": {"message": message}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        endpoint = self.server.endpoint
        if endpoint.is_down:
            return
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, headers, reply = endpoint.answer(self.path, self.headers, request)
        body = json.dumps(reply).encode()
        try:
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            step = 1 if endpoint.drip else len(body)
            for start in range(0, len(body), step):
                self.wfile.write(body[start : start + step])
                endpoint.closing.wait(endpoint.drip)
        except ConnectionError:  # the client has given up
            pass

    def log_message(self, *_):
        pass
