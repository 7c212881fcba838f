"""As much of the Hugging Face hub as a download needs, on a loopback port."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def sha1(data):
    return hashlib.sha1(data).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # (name, branch or commit) -> (commit, files)
        self.gated, self.requests, self.fetched = set(), [], []

    def publish(self, name, files, branch="main"):
        commit = sha1(repr((name, sorted(files.items()))).encode())
        self.commits[name, branch] = self.commits[name, commit] = commit, files


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if match is None:
            return self.reply(404)
        name, action, revision, file = (unquote(part or "") for part in match.groups())
        hub.requests.append(path)
        if (name, "main") not in hub.commits:
            return self.reply(401, error="RepoNotFound")
        if (name, revision or "main") not in hub.commits:
            return self.reply(404, error="RevisionNotFound")
        commit, files = hub.commits[name, revision or "main"]
        if action == "tree":
            tree = [{"type": "file", "path": f, "size": len(data), "oid": sha1(data)} for f, data in files.items()]
            return self.reply(200, json.dumps(tree).encode())
        if action != "resolve":
            siblings = [{"rfilename": f} for f in files]
            return self.reply(200, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode())
        if name in hub.gated:
            return self.reply(401, error="GatedRepo")
        if file not in files:
            return self.reply(404, commit=commit, error="EntryNotFound")
        if self.command == "GET":
            hub.fetched.append(file)
        return self.reply(200, files[file], commit)

    do_HEAD = do_GET

    def reply(self, status, body=b"", commit=None, error=None):
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "ETag": f'"{sha1(body)}"',
            "X-Repo-Commit": commit,
            "X-Error-Code": error,
        }
        for key, value in headers.items():
            if value is not None:
                self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
