"""Hub data sets, against a stand-in on loopback."""

import json
import sys
from functools import partial
from types import ModuleType

import pytest

from looptrain.config.schema import SourceConfig
from looptrain.data.read import sources
from looptrain.errors import InputError
from tests.mock_hub import COMMIT, serving
from tests.tiny import make_tokenizer

pytestmark = pytest.mark.slow  # the Hub's client needs a new interpreter

CARD = """---
configs:
- {config_name: small, data_files: [{split: train, path: "small-*"}, {split: test, path: "held.jsonl"}]}
- {config_name: other, data_files: "other.jsonl"}
---
"""
FILES = {"README.md": CARD} | {
    f"{name}.jsonl": "".join(json.dumps({"q": "?", "a": f"{name} {n}"}) + "\n" for n in range(3))
    for name in ("small-1", "small-2", "held", "other")
}
CLIENT = """
import json, sys, datasets
from looptrain.config.load import build_config
from looptrain.data.prepare import prepare_data
from looptrain.errors import InputError
from tests.data.bench import targets

datasets.config.USE_PARQUET_EXPORT = False  # that service is on another host
for line in sys.stdin:
    config = build_config({"model": {"name": sys.argv[1]}, "data": {"eval_size": 0} | json.loads(line)})
    try:
        data = prepare_data(config, sys.argv[1], None)
        answers = [text.removesuffix("<|im_end|>") for text in targets(data)]
        print(json.dumps([*answers, len(data.eval)]), flush=True)
    except InputError as error:
        print(json.dumps(str(error)), flush=True)
"""


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    make_tokenizer().save_pretrained(folder / "tokenizer")
    files = {name: text.encode() for name, text in FILES.items()}
    with serving({"team/set": files}, folder, CLIENT, folder / "tokenizer") as hub:
        hub.ask = partial(hub.ask, path="team/set")
        yield hub


def uncached(hub):
    name = f"team/set-{len(hub.repositories)}"
    hub.repositories[name] = hub.repositories["team/set"]
    return name


@pytest.mark.oldest
def test_a_limit_streams_only_the_files_that_it_needs_and_the_cache_needs_no_hub(hub):
    assert hub.ask(subset="small", limit=2) == ["small-1 0", "small-1 1", 0]
    assert "small-1.jsonl" in hub.downloads and "small-2.jsonl" not in hub.downloads
    hub.fail()
    again = hub.ask(subset="small", limit=2)
    assert (again, hub.downloads) == (["small-1 0", "small-1 1", 0], [])


def test_subset_and_split(hub):
    assert hub.ask(subset="small", split="test") == ["held 0", "held 1", "held 2", 0]
    assert hub.ask(subset="small", eval_path="team/set")[-2:] == ["small-2 2", 3]


def test_a_revision_pins_the_rows(hub, monkeypatch):
    name, old = uncached(hub), "a" * 40
    monkeypatch.setitem(hub.commits, "v1", old)
    hub.older_files[old] = hub.repositories[name] | {"other.jsonl": b'{"q": "?", "a": "old"}\n'}
    for revision in "v1", old:
        assert hub.ask(path=name, subset="other", revision=revision) == ["old", 0]
    assert hub.ask(path=name, subset="other", limit=1) == ["other 0", 0]
    assert f"data.revision: {name} has no revision v2" in hub.ask(path=name, revision="v2")


def test_what_the_hub_lacks_is_named(hub):
    assert "['small', 'other']" in hub.ask(subset="large")
    assert "team/absent is not a file or folder here" in hub.ask(path="team/absent")


@pytest.mark.parametrize(
    ("failing", "status", "limit"),
    [
        (r"GET /api/datasets/team/[\w-]+$", 429, None),
        ("HEAD .*README.md", 429, None),
        ("/tree/", 502, None),
        ("HEAD .*other.jsonl", 429, None),
        ("GET .*other.jsonl", 503, 3),
    ],
)
def test_a_busy_hub_is_asked_again_and_then_named(hub, failing, status, limit):
    source = {"path": uncached(hub), "subset": "other", "limit": limit}
    hub.fail(failing, status)
    assert f"(HTTP {status}), and did not supply {source['path']}" in hub.ask(**source)
    hub.fail(failing, status, times=2)
    assert hub.ask(**source) == ["other 0", "other 1", "other 2", 0]


def test_the_pause_lasts_until_the_rate_limit_ends(hub):
    hub.fail("/api/datasets", 429, times=1, headers={"RateLimit": '"api";r=0;t=55'})
    assert hub.ask(path=uncached(hub), subset="other", limit=1) == ["other 0", 0]
    assert "It is asked again in 56 s" in hub.printed


@pytest.mark.parametrize("stand_in", [None, ModuleType("datasets")], ids=["absent", "a folder of that name"])
@pytest.mark.parametrize("on_hub", [True, False])
def test_without_datasets_the_remedy_is_named(tmp_path, monkeypatch, stand_in, on_hub):
    for name in "state.json", "data-0.arrow":
        (tmp_path / name).touch()
    monkeypatch.setitem(sys.modules, "datasets", stand_in)
    monkeypatch.setattr(sources, "hub_commit", lambda *_: COMMIT)
    source = SourceConfig(path="team/set" if on_hub else str(tmp_path))
    [open_rows] = sources.find_source(sources.Source(source)).openers
    with pytest.raises(InputError, match="needs the datasets package.*`pip install --upgrade datasets`"):
        next(open_rows().rows)
