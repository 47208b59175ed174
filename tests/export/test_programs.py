"""Requests to a server of the test's own, on loopback."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from looptrain.errors import LooptrainError
from looptrain.export.programs import ServerError, free_port, is_up, request, run_program, running_server

REPLIES = {
    "/empty": (200, b""),
    "/page": (200, b"<html>"),
    "/half-a-character": (200, b'{"token": "\xe2\x82"}'),
    "/loading": (503, b'{"error": "Loading model"}\n'),
}


class Server(BaseHTTPRequestHandler):
    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        echo = json.dumps([self.command, json.loads(sent or "null")]).encode()
        status, body = REPLIES.get(self.path, (200, echo))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_DELETE = do_GET


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_a_proxy_in_the_environment_is_not_used(url, monkeypatch, variable):
    for name in ("no_proxy", "NO_PROXY", "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, url)  # as a proxy it would see the full address, and echo the request
    assert request(f"{url}/empty", {}) is None


def test_json_goes_both_ways(url):
    assert request(url, {"text": "naïve 🙂"}) == ["POST", {"text": "naïve 🙂"}]
    assert request(url, {"model": "a"}, method="DELETE") == ["DELETE", {"model": "a"}]
    assert request(f"{url}/half-a-character") == {"token": "\ufffd"}


def test_a_refusal_quotes_the_server(url):
    with pytest.raises(ServerError) as refusal:
        request(f"{url}/loading")
    assert str(refusal.value) == f'{url}/loading answered 503: {{"error": "Loading model"}}'
    assert refusal.value.reason == "Loading model"


def test_only_a_server_that_is_ready_and_speaks_json_is_up(url):
    assert is_up(url)
    assert not any(map(is_up, [f"{url}/loading", f"{url}/page", f"http://127.0.0.1:{free_port()}"]))


def test_a_script_that_raises_is_quoted_without_its_traceback():
    with pytest.raises(LooptrainError, match="failed:\nKeyError: 'head_dim'$"):
        run_program([sys.executable, "-c", "{}['head_dim']"])


def test_a_server_that_does_not_start_is_quoted_at_its_fault():
    command = [sys.executable, "-c", "print('panic: no such tensor', *range(20), sep='\\n')"]
    with (
        pytest.raises(LooptrainError, match="^It failed:\npanic: no such tensor$"),
        running_server(command, os.environ, f"http://127.0.0.1:{free_port()}", "It failed"),
    ):
        pass
