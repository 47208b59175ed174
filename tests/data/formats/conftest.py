from functools import partial

import pytest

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
    return lambda: monkeypatch.setattr(bench, "prepare_data", partial(bench.prepare_data, stored_format=1))
