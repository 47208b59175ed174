"""Run llama.cpp's and Ollama's programs, and send requests to their servers."""

import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import requests

from looptrain.errors import LooptrainError

_NO_PROXIES = {"http": "", "https": ""}  # a proxy from the environment could not reach a server on loopback


class ServerError(LooptrainError):
    """A server answered with an HTTP error status."""

    def __init__(self, response: requests.Response) -> None:
        super().__init__(f"{response.url} answered {response.status_code}: {response.text.strip()}")
        self.status = response.status_code


def run_program(command: Sequence[object]) -> str:
    """Run a command and return its output. If it fails, the error quotes its last lines."""
    words = [str(word) for word in command]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        raise LooptrainError(f"`{Path(words[0]).name} {words[1]}` failed:\n{last_lines(output)}")
    return output


def last_lines(output: str) -> str:
    return "\n".join(output.strip().splitlines()[-8:])


def request(url: str, body: Any = None, *, method: str = "POST", timeout: float = 1800) -> Any:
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
