from functools import cache

import pytest

from tests.agents.cases import TEMPLATES, save_caller


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    """`caller("appends")` is the folder of a tiny model that calls tools, with a template of that kind."""
    return cache(lambda kind="appends": save_caller(tmp_path_factory.mktemp("caller"), TEMPLATES[kind]))
