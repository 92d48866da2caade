"""A model hub on loopback that speaks as much of huggingface.co's protocol as we use."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "1" * 40


class Sized:
    """Stands for a file that is too large to hold, and that is only listed."""

    def __init__(self, gigabytes):
        self._size = int(gigabytes * 1e9)

    def __len__(self):
        return self._size


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos = {}  # id -> file name -> bytes
        self.gated = set()
        self.downloads = {}  # by repo, for a search
        self.fetched = []  # (file name, first byte) of each download
        self.tamper = lambda data: data
        self.claimed_size = None
        self.stall_at = None  # a download stops at this byte until `resume` is set
        self.resume = threading.Event()
        self.cache = folder / "cache"
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(folder / "hf"),
            "HF_HUB_CACHE": str(self.cache),
            "HF_TOKEN": "",
            "CORTEXLITE_HOME": str(folder / "home"),
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Tests kill their clients."""

    def close(self):
        self.resume.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        query = parse_qs(urlsplit(self.path).query)
        if path == "/api/models":
            return self.search(query)
        repo, name = re.match(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/resolve/\w+/(.+))?", path
        ).groups()
        if repo not in hub.repos:
            return self.begin(404, {"x-error-code": "RepoNotFound"})
        if name is None:
            siblings = [{"rfilename": name} for name in hub.repos[repo]]
            for sibling in siblings if "blobs" in query else ():
                sibling["size"] = len(hub.repos[repo][sibling["rfilename"]])
            self.begin(200, {})
            return self.wfile.write(json.dumps({"id": repo, "siblings": siblings}).encode())
        if repo in hub.gated:
            return self.begin(401, {"x-error-code": "GatedRepo"})
        data = hub.repos[repo][name]
        start = int(re.sub(r"\D", "", self.headers.get("range", "0")))
        headers = {
            "etag": f'"{hashlib.sha256(data).hexdigest()}"',
            "x-repo-commit": COMMIT,
            "content-length": hub.claimed_size or len(data) - start,
        }
        if start:
            headers["content-range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self.begin(206 if start else 200, headers)
        if self.command == "GET":
            hub.fetched.append((name, start))
            stall = hub.stall_at or len(data)
            self.wfile.write(hub.tamper(data)[start:stall])
            if stall < len(data):
                hub.resume.wait(60)
                self.wfile.write(data[stall:])

    do_HEAD = do_GET

    def search(self, query):
        """It filters by tag and by a part of the id, and has only the fields to `expand`."""
        hub, found = self.server, []
        for repo, files in hub.repos.items():
            tags = {name.rpartition(".")[2] for name in files}
            if query["search"][0].lower() in repo.lower() and tags >= set(query.get("filter", ())):
                gated = "manual" if repo in hub.gated else False
                facts = {"downloads": hub.downloads.get(repo, 0), "likes": 3, "gated": gated}
                found.append({"id": repo} | {key: facts[key] for key in query["expand"]})
        for key in query.get("sort", ()):
            found.sort(key=lambda repo: -repo[key])
        self.begin(200, {})
        self.wfile.write(json.dumps(found[: int(query["limit"][0])]).encode())

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
