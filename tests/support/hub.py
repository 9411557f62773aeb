"""A model hub on loopback, which notes what is downloaded."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/", 4)
        if len(parts) < 4:
            return self.answer(404, b"")
        name, verb, revision = "/".join(parts[:2]), *parts[2:4]
        branches = self.server.repositories.get(name, {})
        commits = {digest(f"{name} {branch}".encode()): branch for branch in branches}
        if (branch := commits.get(revision, revision)) not in branches:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound" if branches else "RepoNotFound"})
        files, commit = branches[branch], digest(f"{name} {branch}".encode())
        if verb == "revision":
            siblings = [{"rfilename": path} for path in files]
            return self.answer(200, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode())
        if verb == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": digest(data)} for path, data in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        if parts[4] not in files:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.headers.get("Range", "").startswith("bytes=0-"):
            return self.answer(206, files[parts[4]][: int(self.headers["Range"].removeprefix("bytes=0-")) + 1])
        if self.command == "GET":
            self.server.downloaded.append(f"{name}/{parts[4]}")
        self.answer(200, files[parts[4]], {"X-Repo-Commit": commit, "ETag": f'"{digest(files[parts[4]])}"'})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def local_hub(home):
    """Fill its `repositories`, by name and branch. `variables` point a command at it, with an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.repositories, hub.downloaded = {}, []
        hub.variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home)}
        hub.variables |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_XET": "1"}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
