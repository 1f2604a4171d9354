"""A model hub on loopback that serves local directories."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from huggingface_hub import constants, hf_api

COMMIT = "a" * 40
_ROUTE = re.compile(r"(?:/api/models|/datasets)?/([^/]+/[^/?]+)(?:/(resolve|tree|revision)/[^/?]+/?([^?]*))?")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        repository, action, name = _ROUTE.match(self.path).groups()
        if repository.startswith("gated/"):
            return self.respond(401, error_code="GatedRepo")
        if (root := self.server.repositories.get(repository)) is None:
            return self.respond(404, error_code="RepoNotFound")
        files = {path.relative_to(root).as_posix(): path for path in root.rglob("*") if path.is_file()}
        if action == "resolve":
            self.server.requested_files.append(name)
            return (
                self.respond(200, files[name].read_bytes())
                if name in files
                else self.respond(404, b"", "EntryNotFound")
            )
        if action == "tree":
            document = [
                {"type": "file", "path": n, "size": path.stat().st_size, "oid": COMMIT} for n, path in files.items()
            ]
        else:
            document = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return self.respond(200, json.dumps(document).encode())

    do_HEAD = do_GET

    def respond(self, status, body=b"", error_code=""):
        self.send_response(status)
        etag = hashlib.sha256(body).hexdigest()
        headers = {"Content-Length": len(body), "ETag": etag, "X-Repo-Commit": COMMIT, "X-Error-Code": error_code}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serve_hub(cache_directory):
    """Yield the server. Add directories to its `repositories` by hub id; every id under `gated/` is gated."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.requested_files = {}, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        overrides = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache_directory),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        try:
            with mock.patch.multiple(constants, **overrides), mock.patch.object(hf_api.api, "endpoint", url):
                yield server
        finally:
            server.shutdown()
