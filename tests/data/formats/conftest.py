from dataclasses import replace

import pytest

from looptrain.data.source import SourceLoader
from tests.data import bench


@pytest.fixture
def use_method(monkeypatch):
    """After `use_method("dpo")`, `prepare` reads rows for that method."""
    build_config = bench.build_config

    def use(name, **keys):
        method = {"name": name, **keys} | ({"rewards": ["stops"]} if name == "grpo" else {})
        monkeypatch.setattr(bench, "build_config", lambda tables: build_config(tables | {"method": method}))

    return use


@pytest.fixture
def as_format_1(monkeypatch):
    """After `as_format_1()`, `prepare` reads rows for a run that was stored in that format."""
    load = SourceLoader.load

    def load_again(self, source):
        return load(self, replace(source, stored_format=1))

    return lambda: monkeypatch.setattr(SourceLoader, "load", load_again)
