"""A stand-in for the Hugging Face hub on loopback, with one gated repository."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

NAME, TOKEN = "org/gated", "hf_stand_in"


def sha1(content):
    return hashlib.sha1(content).hexdigest()


@contextlib.contextmanager
def serve_hub(branches, lags=False, refusals=None):
    """`branches` gives the folder of each. Yields the address, and a list of the files sent.

    One that lags is a mirror whose branches name commits that it has not copied yet.
    A branch moves when the caller gives it another branch's folder.
    `refusals` maps a part of a path to the status and headers that it gets.
    """
    folders, sent = {sha1(bytes(folder)): folder for folder in branches.values()}, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            for part, refusal in (refusals or {}).items():
                if part in path:
                    return self.reply(*refusal)
            if match := re.fullmatch(rf"/api/models/{NAME}/revision/(\w+)", path):
                if match[1] not in branches:
                    return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
                return self.reply_json(
                    {"id": NAME, "sha": sha1(bytes(branches[match[1]]) + b"+" * lags)}
                )
            if match := re.fullmatch(rf"/api/models/{NAME}/tree/(\w+)", path):
                if match[1] not in folders:
                    return self.reply(404, {})
                root = folders[match[1]]
                paths = (x for x in root.rglob("*") if x.is_file())
                files = {str(x.relative_to(root)): x.read_bytes() for x in paths}
                return self.reply_json(
                    [
                        {"type": "file", "path": name, "size": len(data), "oid": sha1(data)}
                        for name, data in files.items()
                    ]
                )
            if not (match := re.fullmatch(rf"/{NAME}/resolve/(\w+)/(.+)", path)):
                return self.reply(404, {"X-Error-Code": "RepoNotFound"})
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                return self.reply(401, {"X-Error-Code": "GatedRepo"})
            commit = sha1(bytes(branches[match[1]])) if match[1] in branches else match[1]
            if not (folders[commit] / match[2]).exists():
                return self.reply(404, {"X-Error-Code": "EntryNotFound"})
            data = (folders[commit] / match[2]).read_bytes()
            sent.extend([match[2]] * (self.command == "GET"))
            self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{sha1(data)}"'}, data)

        do_HEAD = do_GET

        def reply_json(self, content):
            self.reply(200, {}, json.dumps(content).encode())

        def reply(self, status, headers, body=b""):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", sent
        finally:
            server.shutdown()


def use_hub(address, monkeypatch):
    """Points this process's client at a stand-in."""
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
