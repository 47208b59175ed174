import shutil

import pytest

from looptrain.export.programs import free_port
from tests.export.runs import running_ollama


def pytest_itemcollected(item):
    if "ollama" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _no_ollama_but_ours(monkeypatch, tmp_path):
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{free_port()}")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "no-models"))


@pytest.fixture(scope="session")
def _ollama_server(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("needs ollama on PATH")
    with running_ollama(tmp_path_factory.mktemp("ollama")) as variables:
        yield variables


@pytest.fixture
def ollama(_no_ollama_but_ours, _ollama_server, monkeypatch):
    """The address of a real Ollama with a store of its own."""
    for name, value in _ollama_server.items():
        monkeypatch.setenv(name, value)
    return f"http://{_ollama_server['OLLAMA_HOST']}"
