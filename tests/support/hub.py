"""A mock of the Hugging Face Hub on loopback, with one repository."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "some/model"
HANG = "hang"
ROUTES = {
    "info": rf"/api/models/{NAME}(?:/revision/(?P<revision>.+))?",
    "tree": rf"/api/models/{NAME}/tree/(?P<revision>[^/]+)",
    "file": rf"/{NAME}/resolve/(?P<revision>[^/]+)/(?P<file>.+)",
}


class Hub(ThreadingHTTPServer):
    """The mock server. It records every request, and `fault` makes chosen ones fail."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.branches = {}
        self.requests = []
        self.downloads = []
        # Called with a route's name and a file. It may return an HTTP status, or HANG.
        self.fault = lambda route, file: None
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, files, branch="main"):
        """Add a commit with these files, point the branch at it, and return its hash."""
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        self.branches[branch] = commit
        return commit

    def close(self):
        self.released.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    """Serves the hub's routes for model info, file lists and files."""

    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        matches = ((route, re.fullmatch(pattern, path)) for route, pattern in ROUTES.items())
        route, match = next(((route, match) for route, match in matches if match), (None, None))
        if not match:
            return self.reply(401, X_Error_Code="RepoNotFound")
        revision = match["revision"] or "main"
        file = match.groupdict().get("file")
        hub.requests.append((route, file))
        if (fault := hub.fault(route, file)) == HANG:
            hub.released.wait()
        elif fault:
            return self.reply(fault, **{"X_Error_Code": "GatedRepo"} if fault == 403 else {})
        commit = hub.branches.get(revision, revision)
        if (files := hub.commits.get(commit)) is None:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if route == "info":
            return self.reply(200, json.dumps({"id": NAME, "sha": commit}).encode())
        if route == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": etag(data)}
                for name, data in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if file not in files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if self.command == "GET":
            hub.downloads.append(file)
        return self.reply(200, files[file], X_Repo_Commit=commit, ETag=f'"{etag(files[file])}"')

    do_HEAD = do_GET

    def reply(self, status, body=b"", **headers):
        with suppress(OSError):  # The client may have left.
            self.send_response(status)
            for name, value in (headers | {"Content_Length": len(body)}).items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    def log_message(self, *_):
        pass


def etag(data):
    return hashlib.sha1(data).hexdigest()
