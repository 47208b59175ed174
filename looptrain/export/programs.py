"""Run llama.cpp's and Ollama's programs, and send requests to their servers."""

import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import requests

from looptrain.errors import LooptrainError

_NO_PROXIES = {"http": "", "https": ""}  # a proxy from the environment could not reach a server on loopback
_START_SECONDS = 900
_FAULT = re.compile(r"error loading model|panic|GGML_ASSERT|fatal error")  # as llama.cpp and Go report one


class ServerError(LooptrainError):
    """A server answered with an HTTP error status."""

    def __init__(self, response: requests.Response) -> None:
        super().__init__(f"{response.url} answered {response.status_code}: {response.text.strip()}")
        self.reason = response.text.strip()
        with suppress(ValueError, LookupError, TypeError):
            error = response.json()["error"]  # text from Ollama, and an object from llama.cpp
            self.reason = error if isinstance(error, str) else error["message"]


def run_program(command: Sequence[object]) -> str:
    """Run a command and return its output. If it fails, the error quotes its last lines."""
    words = [str(word) for word in command]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        raise LooptrainError(f"`{Path(words[0]).name} {Path(words[1]).name}` failed:\n{_last_lines(output)}")
    return output


@contextmanager
def running_server(
    command: Sequence[str], environment: Mapping[str, str], health_url: str, failure: str
) -> Iterator[None]:
    """Run a server for the length of the block, which begins once `health_url` answers.

    If it does not start, the error is `failure`. That error, and any from a request, quotes its log.
    """
    with tempfile.TemporaryFile() as log:

        def error(message: str) -> LooptrainError:
            log.seek(0)
            output = log.read().decode(errors="replace")
            fault = next((line[:400] for line in output.splitlines() if _FAULT.search(line)), "")
            if not fault and server.poll() is not None:
                fault = _last_lines(output)
            return LooptrainError(f"{message}:\n{fault}" if fault else message)

        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not is_up(health_url):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise error(failure)
                time.sleep(0.05)
            yield
        except ServerError as refusal:
            raise error(f"{command[0]} answered: {refusal.reason}") from None
        except requests.RequestException:
            raise error(f"{command[0]} stopped answering") from None
        finally:
            server.terminate()  # which lets Ollama end the processes that it started
            with suppress(subprocess.TimeoutExpired):
                server.wait(10)
            server.kill()
            server.wait()


def _last_lines(output: str) -> str:
    """The end of a program's output. Of a Python traceback, only the error."""
    count = 1 if "Traceback (most recent call last)" in output else 8
    return "\n".join(output.strip().splitlines()[-count:])


def request(url: str, body: Any = None, *, method: str = "POST", timeout: float | None = 1800) -> Any:
    """Send `body` as JSON. Returns the JSON reply, or None for an empty one."""
    response = requests.request(method, url, json=body, timeout=timeout, proxies=_NO_PROXIES)
    if not response.ok:
        raise ServerError(response)
    return response.json() if response.content else None


def is_up(url: str) -> bool:
    """Whether a server answers at this address without an error."""
    try:
        request(url, method="GET", timeout=5)
    except (requests.RequestException, ServerError):
        return False
    return True


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])
