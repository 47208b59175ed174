"""A stand-in for the Hugging Face Hub on loopback, and a process that uses it."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

COMMIT = "c" * 40
TOKEN = "hf_synthetic"  # the one that may write
_REQUEST = re.compile(r"(?:/api)?(?:/models|/datasets)?/(team/[\w-]+)(?:/([\w-]+)/(\w+)/?(.*))?")
_QUICK_PAUSES = "import time; pause = time.sleep; time.sleep = lambda seconds: pause(seconds / 500)\n"
# As in conftest.py: no waiting for the disk, and the garbage collector looks at each object only once.
_QUICK_WORK = """
import gc, os
os.fsync = os.fstat
gc.callbacks.append(lambda phase, _: phase == "stop" and gc.freeze())
"""


def _oid(content):
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlparse(self.path).path)
        status, headers, body = self.server.upload(path, sent, self.headers) or self.server.answer(
            self.command, path
        )
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, repositories):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories = repositories  # each is a dict of names and bytes
        self.commits = {"main": COMMIT}  # of each branch or tag
        self.older_files = {}  # by commit; any other commit has the repository's files
        self.requests, self.downloads = [], []
        self.private, self.commits_made = set(), 0
        self.delay = 0
        self.fail(times=0)

    def fail(self, pattern="", status=503, times=10**6, headers=None):
        """So many of the requests that match, as in "GET /path", get this status."""
        self._pattern, self._failure, self._failures_left = pattern, (status, headers or {}, b""), times

    def upload(self, path, sent, headers):
        """The answer to a request that creates or changes a repository. None for any other."""
        match = re.fullmatch(r"/api/(?:validate-yaml|repos/create|models/(.+)/(preupload|commit)/main)", path)
        if not match:
            return None
        url, status, value = f"http://127.0.0.1:{self.server_port}", 200, {}
        if path.endswith("validate-yaml"):
            pass
        elif headers["Authorization"] != f"Bearer {TOKEN}":
            status = 401
        elif path.endswith("create"):
            asked = json.loads(sent)
            name = f"{asked['organization']}/{asked['name']}"
            status, value = 409 if name in self.repositories else 200, {"url": f"{url}/{name}"}
            if status == 200 and (asked.get("private") or asked.get("visibility") == "private"):
                self.private.add(name)
            self.repositories.setdefault(name, {})
        elif match[2] == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            value = {"files": [{"path": file["path"]} | mode for file in json.loads(sent)["files"]]}
        else:
            files = self.repositories[match[1]]
            for line in map(json.loads, sent.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            self.commits_made += 1
            value = {"commitUrl": f"{url}/{match[1]}/commit/{COMMIT}", "commitOid": COMMIT}
        return status, {}, json.dumps(value).encode()

    def answer(self, method, path):
        self.requests.append(f"{method} {path}")
        time.sleep(self.delay)
        if self._failures_left and re.search(self._pattern, f"{method} {path}"):
            self._failures_left -= 1
            return self._failure
        match = _REQUEST.fullmatch(path)
        if not match or match[1] not in self.repositories:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        repository, kind, revision, name = match.groups()
        commit = self.commits.get(revision or "main", revision)
        if len(commit) != len(COMMIT):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files, headers = (
            self.older_files.get(commit, self.repositories[repository]),
            {"X-Repo-Commit": commit},
        )
        if kind == "resolve" and name in files:
            if method == "GET":
                self.downloads.append(name)
            return 200, headers | {"ETag": f'"{_oid(files[name])}"'}, files[name]
        if name:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        listing = [{"type": "file", "path": n, "size": len(b), "oid": _oid(b)} for n, b in files.items()]
        about = {"id": repository, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        about["private"] = repository in self.private
        return 200, headers, json.dumps({"tree": listing, "paths-info": []}.get(kind, about)).encode()


@contextmanager
def serving(repositories, folder, script, *arguments):
    """Yields a Hub whose `ask(**question)` has `script` answer a line of JSON with another.

    The Hub's client reads its address when it is imported, so the script gets a process of its own.
    """
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
    with Hub(repositories) as hub, (folder / "stderr").open("w") as stderr:
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(folder),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "TQDM_POSITION": "-1",  # the client then draws its bars as it would on a terminal
        }
        with subprocess.Popen(
            [sys.executable, "-c", _QUICK_PAUSES + _QUICK_WORK + script, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            env=environment,
            cwd=Path(__file__).parent.parent,
        ) as client:

            def ask(**question):
                hub.requests, hub.downloads = [], []
                start = (folder / "stderr").stat().st_size
                print(json.dumps(question), file=client.stdin, flush=True)
                answer = client.stdout.readline()
                hub.printed = (folder / "stderr").read_bytes()[start:].decode()
                hub.fail(times=0)
                assert answer, hub.printed
                return json.loads(answer)

            hub.ask = ask
            yield hub
        hub.shutdown()
