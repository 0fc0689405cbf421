"""A small S3 server in memory, which counts its requests and misbehaves on demand.

It has what a run through a bucket needs, except multipart uploads, and checks no signature.
"""

import random
import re
import threading
import time
from collections import Counter
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


@dataclass
class Faults:
    down: bool = False
    """Every connection is dropped."""
    throttled: float = 0.0
    """The share of requests that get 503, or 409 if they are create-only."""
    lost_answers: float = 0.0
    """The share of requests that take effect, and whose connection is then dropped."""
    lag: float = 0.0
    """Seconds for which reads and listings do not show a new object."""
    latency: float = 0.0
    ignores_conditions: bool = False
    refusal: tuple[int, bytes] | None = None
    """The status and the body that every request gets."""
    cut_after: int | None = None
    """The bytes of an answer's body after which its connection is dropped."""
    trickle: float = 0.0
    """Seconds before each KiB of an answer's body."""


class FlakyS3(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, host="127.0.0.1", port=0, seed=0):
        super().__init__((host, port), _Handler)
        self.faults, self.objects, self.requests = Faults(), {}, Counter()
        self.served, self.authorization = 0, ""
        """The bytes of all answers' bodies, and the last request's credentials."""
        self.visible_from, self.lock, self.random = {}, threading.Lock(), random.Random(seed)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients are killed in the middle of requests."""

    def options(self):
        """The `store_options` that lead here, with dummy credentials."""
        return {
            "endpoint": "http://{}:{}".format(*self.server_address),
            "access_key_id": "dummy",
            "secret_access_key": "dummy",
            "region": "us-east-1",
            "client_options": {"allow_http": True, "timeout": "3s", "connect_timeout": "1s"},
        }

    def environment(self):
        """The variables that lead a command here."""
        options = self.options() | {"allow_http": "true"}
        return {f"AWS_{key.upper()}": text for key, text in options.items() if type(text) is str}

    def visible(self, key):
        return key in self.objects and self.visible_from[key] <= time.monotonic()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def serve(self):
        server, faults, url = self.server, self.server.faults, urlsplit(self.path)
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        self.close_connection = faults.down or len(body) < length
        if self.close_connection:
            return
        time.sleep(faults.latency)
        key, query = unquote(url.path).lstrip("/").partition("/")[2], parse_qs(url.query)
        method = "LIST" if "list-type" in query else self.command
        with server.lock:
            server.requests[method] += 1
            server.authorization = self.headers.get("Authorization", "")
            if faults.refusal:
                (status, answer), headers = faults.refusal, {}
            elif server.random.random() < faults.throttled:
                status, headers, answer = 409 if "If-None-Match" in self.headers else 503, {}, b""
            else:
                status, headers, answer = getattr(self, method.lower())(key, query, body)
            self.close_connection = server.random.random() < faults.lost_answers
        if self.close_connection:
            return
        self.send_response(status)
        common = {"ETag": '"1"', "Last-Modified": self.date_time_string(0)}
        for name, value in (common | headers | {"Content-Length": len(answer)}).items():
            self.send_header(name, value)
        self.end_headers()
        if method != "HEAD":
            self.send_body(answer, faults)

    def send_body(self, answer, faults):
        sent = answer[: faults.cut_after]
        self.close_connection = len(sent) < len(answer)
        with self.server.lock:
            self.server.served += len(sent)
        step = 2**10 if faults.trickle else 2**30
        for start in range(0, len(sent), step):
            time.sleep(faults.trickle)
            self.wfile.write(sent[start : start + step])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def put(self, key, _, body):
        server = self.server
        conditional = "If-None-Match" in self.headers and not server.faults.ignores_conditions
        if conditional and key in server.objects:
            return 412, {}, b""
        server.visible_from.setdefault(key, time.monotonic() + server.faults.lag)
        server.objects[key] = body
        return 200, {}, b""

    def get(self, key, *_):
        if not self.server.visible(key):
            return 404, {}, b""
        data = self.server.objects[key]
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            first, last = int(asked[1]), min(int(asked[2]), len(data) - 1)
            span = {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
            return 206, span, data[first : last + 1]
        return 200, {}, data

    head = get

    def delete(self, key, *_):
        self.server.objects.pop(key, None)
        return 204, {}, b""

    def post(self, _, __, body):
        keys = re.findall(r"<Key>(.*?)</Key>", body.decode())
        for key in keys:
            self.delete(key)
        deleted = "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys)
        return 200, {}, f"<DeleteResult>{deleted}</DeleteResult>".encode()

    def list(self, _, query, __):
        entries = "".join(
            f"<Contents><Key>{key}</Key><Size>{len(data)}</Size>"
            "<LastModified>2000-01-01T00:00:00Z</LastModified></Contents>"
            for key, data in sorted(self.server.objects.items())
            if key.startswith(query.get("prefix", [""])[0]) and self.server.visible(key)
        )
        return 200, {}, f"<ListBucketResult>{entries}</ListBucketResult>".encode()

    def log_message(self, *_):
        pass
