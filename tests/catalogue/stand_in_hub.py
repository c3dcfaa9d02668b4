"""A stand-in for the Hugging Face hub on loopback, with the faults that a download can meet."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # repo: {name: bytes}
        self.renamed = {}  # old repo: new repo
        self.requests = []  # (method, path)
        self.transfers = []  # (name, first byte) of each download
        self.faults = {}  # name: what goes wrong with each of its next downloads: "cut", "refuse", "stall" or "flip"
        self.stalled_route = None  # "listing", or "xet" for the Xet storage
        self.honours_ranges = True
        self.is_stalling = threading.Event()
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def fetched(self):
        """The last part of the name of each file that was downloaded."""
        return [name.rsplit("/", 1)[-1] for name, _ in self.transfers]

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


def listed(name, data):
    """A file's entry in a listing. Like the hub, it gives a sha256 only for weights."""
    blob_id = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    entry = {"rfilename": name, "size": len(data), "blobId": blob_id}
    if name.endswith(".safetensors"):
        lfs = {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
        entry |= {"blobId": "0" * 40, "lfs": lfs}
    return entry


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        if path == "/xet-token":
            token = {"X-Xet-Cas-Url": f"{hub.url}/xet", "X-Xet-Access-Token": "t", "X-Xet-Token-Expiration": 2**33}
            return self.reply(
                json.dumps({"casUrl": f"{hub.url}/xet", "accessToken": "t", "exp": 2**33}).encode(), token
            )
        if path.startswith("/xet/"):
            return self.stall()
        owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/")
        repo = f"{owner}/{name}"
        if repo in hub.renamed:
            return self.reply(b"", {"Location": self.path.replace(repo, hub.renamed[repo])}, status=307)
        if repo not in hub.repos:
            return self.send_error(404)
        files = hub.repos[repo]
        if rest[:1] in ([], ["revision"]):
            if hub.stalled_route == "listing":
                return self.stall()
            siblings = [listed(name, data) for name, data in files.items()]
            return self.reply(json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode())
        name = "/".join(rest[2:])
        return self.describe(files[name]) if self.command == "HEAD" else self.send_file(name, files[name])

    do_HEAD = do_GET

    def describe(self, data):
        sha256 = hashlib.sha256(data).hexdigest()
        headers = {"ETag": f'"{sha256}"', "X-Repo-Commit": COMMIT}
        if self.server.stalled_route == "xet":
            headers |= {"X-Xet-Hash": sha256, "X-Xet-Refresh-Route": f"{self.server.url}/xet-token"}
        self.reply(data, headers)

    def send_file(self, name, data):
        hub = self.server
        fault = hub.faults[name].pop(0) if hub.faults.get(name) else None
        if fault == "refuse":
            return self.send_error(403)
        if fault == "flip":
            data = data[:-1] + bytes([data[-1] ^ 1])
        wanted = self.headers.get("Range") if hub.honours_ranges else None
        start = int(wanted.removeprefix("bytes=").split("-")[0]) if wanted else 0
        hub.transfers.append((name, start))
        headers = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
        sent = (len(data) - start) * 3 // 4 if fault in ("cut", "stall") else None
        self.reply(data[start:], headers, status=206 if start else 200, sent=sent)
        if fault == "stall":
            self.stall()

    def stall(self):
        self.server.is_stalling.set()
        self.server.closing.wait()

    def reply(self, data, headers=None, status=200, sent=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # the download was cancelled
                self.wfile.write(data[:sent])

    def log_message(self, *_):
        pass
