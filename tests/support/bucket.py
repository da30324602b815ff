"""A stand-in for Google Cloud Storage: as much of its JSON API as tensorstore's driver uses.

An object is a file, so unlike in a real bucket `a` and `a/b` cannot both exist.
"""

import contextlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

ROUTE = re.compile(r"(?:/upload)?/storage/v1/b/(\w[\w.-]*)/o(?:/(.+))?")
PAGE = 50  # Small, so that listing a checkpoint takes several pages.


@contextlib.contextmanager
def serve_bucket(folder, before_change=lambda: None, before_upload=lambda: None):
    """Serve folder/BUCKET/PATH as gs://BUCKET/PATH, and yield a client's environment.

    Give it to a child process: tensorstore settles on its credentials once per process.
    `before_change` is called before each upload and deletion, and may give a reason to refuse it.
    `before_upload` may delay an upload, while other requests go on.
    """
    with Server(Path(folder)) as server:
        server.before_change, server.before_upload = before_change, before_upload
        thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
        thread.start()
        address = f"127.0.0.1:{server.server_port}"
        try:
            yield {
                "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
                "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
                # Given a token, tensorstore reads no credentials and asks no metadata server.
                "GOOGLE_AUTH_TOKEN_FOR_TESTING": "stand-in",
                # Should that change, the question still comes here.
                "GCE_METADATA_ROOT": address,
                "GCE_METADATA_HOST": address,
                # An inherited proxy would be another host.
                "no_proxy": "127.0.0.1",
                "NO_PROXY": "127.0.0.1",
            }
        finally:
            server.shutdown()
            thread.join()


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # Tensorstore opens dozens of connections at once.

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.lock = threading.Lock()  # OCDBT counts on conditional writes being atomic.
        self.generations = {}

    def generation(self, file):
        """Zero stands for a missing object, as in the API's conditions."""
        if not file.is_file():
            return 0
        # File times notice a test's own edits, but are too coarse to tell quick uploads apart.
        return max(file.stat().st_mtime_ns, self.generations.get(file, 1))


def failure(status, message):
    return status, {"error": {"code": status, "message": message}}, {}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):  # Tests kill clients halfway.
            super().handle()

    def respond(self):
        length = int(self.headers.get("Content-Length", 0))
        upload = self.rfile.read(length)
        if len(upload) < length:
            raise ConnectionError("An upload that was cut short stores nothing.")
        if upload:
            self.server.before_upload()
        with self.server.lock:
            status, body, headers = self.answer(upload)
        if isinstance(body, dict):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_DELETE = respond

    def answer(self, upload):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        route = ROUTE.fullmatch(url.path)
        if not route:
            return failure(404, "Not Found")
        if route[1] == "forbidden":
            return failure(403, "The caller does not have access to the bucket.")
        bucket = self.server.folder / route[1]
        if not bucket.is_dir():
            return failure(404, "The specified bucket does not exist.")
        name = unquote(route[2]) if route[2] else query.get("name")
        if name is None:
            return self.list_objects(bucket, query)
        if {"", ".", ".."} & set(name.split("/")):
            # A bucket takes names literally, where the file system would tidy them up.
            return failure(400 if self.command == "POST" else 404, f"No file can be named {name}")

        file = bucket / name
        generation = self.server.generation(file)
        if not generation and self.command != "POST":
            return failure(404, f"No such object: {bucket.name}/{name}")
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return failure(412, "A precondition did not hold.")
        if query.get("ifGenerationNotMatch") == str(generation):
            return 304, b"", {}
        if self.command != "GET" and (reason := self.server.before_change()):
            return failure(403, reason)
        if self.command == "DELETE":
            file.unlink()
            return 204, b"", {}
        if self.command == "POST":
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(upload)
            except OSError as error:  # A 5xx would be retried for minutes.
                return failure(400, str(error))
            self.server.generations[file] = max(time.time_ns(), generation + 1)
        elif query.get("alt") == "media":
            return self.download(file, {"x-goog-generation": generation})
        return 200, self.describe(bucket, name), {}

    def download(self, file, headers):
        if "Range" not in self.headers:
            return 200, file.read_bytes(), headers
        size = file.stat().st_size
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start = int(first) if first else max(size - int(last), 0)
        stop = min(int(last) + 1, size) if first and last else size
        if start >= stop:
            return failure(416, "The requested range cannot be satisfied.")
        with file.open("rb") as opened:
            opened.seek(start)
            content = opened.read(stop - start)
        return 206, content, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{size}"}

    def list_objects(self, bucket, query):
        every = (
            file.relative_to(bucket).as_posix() for file in bucket.rglob("*") if file.is_file()
        )
        # The token is a name rather than a count, because delete_range deletes between pages.
        start = bytes.fromhex(query.get("pageToken", "")).decode() or query.get("startOffset", "")
        end, prefix = query.get("endOffset"), query.get("prefix", "")
        names = sorted(
            n for n in every if n.startswith(prefix) and start <= n and (not end or n < end)
        )
        page = {"items": [self.describe(bucket, name) for name in names[:PAGE]]}
        if len(names) > PAGE:
            page["nextPageToken"] = names[PAGE].encode().hex()
        return 200, page, {}

    def describe(self, bucket, name):
        file = bucket / name
        size, generation = file.stat().st_size, self.server.generation(file)
        return {"name": name, "size": str(size), "generation": str(generation)}
