"""A stand-in for the W&B service on loopback, with just enough of its protocol for the real client."""

import gzip
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import wandb


class Service(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rows, self.views = [], []
        self.failing = False
        self.refused = 0

    def wait_until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "the client did not call the server"
            time.sleep(0.05)

    def answer(self, path, request):
        if path.endswith("file_stream"):
            lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.rows += map(json.loads, lines)
            return {}
        query, given = request.get("query", ""), request.get("variables") or {}
        if "upsertBucket" in query:
            project = {"name": given.get("project") or "project", "entity": {"name": "team"}}
            bucket = {"id": "1", "name": given.get("name"), "displayName": "run", "project": project}
            return {"data": {"upsertBucket": {"bucket": bucket}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in given["files"]]
            return {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}}
        if "upsertView" in query:
            self.views.append(given)
            return {"data": {"upsertView": {"view": {"id": "1", "name": given["name"]}, "inserted": True}}}
        if "viewer" in query:
            return {"data": {"viewer": {"id": "1", "entity": "team", "username": "user", "flags": "{}"}}}
        if "RunResumeStatus" in query:
            return {"data": {"model": {"id": "1", "name": "project", "bucket": None}}}
        return {"data": {}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.failing:
            self.server.refused += 1
            return self.reply(503, {})
        if self.command == "PUT":
            return self.reply(200, {})
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.reply(200, self.server.answer(self.path, json.loads(body)))

    do_PUT = do_POST

    def reply(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def serving(monkeypatch, folder):
    """Starts the server and points a fresh W&B client at it, with a made-up key and its own folders."""
    service = Service()
    threading.Thread(target=service.serve_forever, daemon=True).start()
    wandb.teardown()
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_BASE_URL", service.url)
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
        monkeypatch.setenv(name, str(folder / name.lower()))
    try:
        yield service
    finally:
        service.failing = False
        wandb.teardown()
        service.shutdown()
        service.server_close()
