"""The real Hub client, in a process of its own, against a stand-in on loopback."""

import base64
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import looptrain
from looptrain.runtime.run_folder import RunFolder
from tests.runs import LORA, settings

TOKEN = "hf_synthetic"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(
            404 if self.server.private is None else 200, {"id": "me/tuned", "private": self.server.private}
        )

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        hub = self.server
        if self.path == "/api/validate-yaml":
            self.reply(200, {})
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, {"error": "Invalid credentials"})
        elif self.path == "/api/repos/create":
            asked, existed = json.loads(body), hub.private is not None
            if not existed:
                hub.private = bool(asked.get("private") or asked.get("visibility") == "private")
            self.reply(409 if existed else 200, {"url": f"{hub.url}/me/tuned"})
        elif "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply(200, {"files": [{"path": file["path"]} | mode for file in json.loads(body)["files"]]})
        else:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.reply(200, {"commitUrl": f"{hub.url}/me/tuned/commit/{'a' * 40}", "commitOid": "a" * 40})

    def reply(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.private, server.files = f"http://127.0.0.1:{server.server_port}", None, {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model, sums_file):
    quick = {"train.max_steps": 1, "train.packing": "padded"}
    config = settings(tiny_model(), sums_file, tmp_path_factory.mktemp("run"), LORA, quick)
    return RunFolder(looptrain.train(config).output_dir)


@pytest.fixture
def push(hub, run, tmp_path):
    def command(*flags, token=TOKEN, repo="me/tuned"):
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))
        }
        own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_TOKEN": token, "NO_PROXY": "127.0.0.1"}
        words = [sys.executable, "-m", "looptrain", "push", run.path, "--repo", repo, *flags]
        return subprocess.run(words, env=inherited | own, capture_output=True, text=True)

    return command


def test_push_is_private_and_sends_final_without_local_paths(push, hub, run, tiny_model):
    done = push()
    assert (done.returncode, done.stdout, hub.private) == (0, f"{hub.url}/me/tuned\n", True), done.stderr
    assert sorted(hub.files) == sorted(os.listdir(run.final))
    assert hub.files["adapter_model.safetensors"] == (run.final / "adapter_model.safetensors").read_bytes()
    assert json.loads(hub.files["adapter_config.json"])["base_model_name_or_path"] == tiny_model().name
    assert TOKEN not in done.stderr
    assert not [name for name, content in hub.files.items() if str(tiny_model().parent).encode() in content]


def test_a_public_repository_takes_the_flag_each_time(push, hub):
    assert (push("--public").returncode, hub.private) == (0, False)
    hub.files.clear()
    done = push()
    assert (done.returncode, hub.files) == (2, {})
    assert "--public" in done.stderr


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ({"token": ""}, "hf auth login"),
        ({"token": "hf_other"}, "hf auth login"),
        ({"repo": "a b"}, "USER/NAME"),
    ],
)
def test_bad_input(push, hub, change, remedy):
    done = push(**change)
    assert (done.returncode, hub.files) == (2, {})
    assert remedy in done.stderr and "Traceback" not in done.stderr
