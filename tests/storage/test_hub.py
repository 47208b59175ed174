"""Models on the Hub, against a stand-in on loopback."""

import itertools
import sys

import pytest

from tests.mock_hub import COMMIT, serving
from tests.tiny import make_model, make_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")]

CLIENT = """
import json, multiprocessing, sys, torch
from transformers import LlamaForCausalLM
from looptrain.config.schema import ModelConfig
from looptrain.data.render.tokenizer import load_tokenizer
from looptrain.errors import InputError
from looptrain.model.base import find_base
from looptrain.model.load import load_model

def load(name):
    settings = ModelConfig(name=name)
    try:
        base = find_base(settings)
        tokenizer = load_tokenizer(settings, base.location)
        load_model(base, settings, "eager", None, torch.device("cpu"))
    except InputError as error:
        return str(error)
    return "loaded" if tokenizer.chat_template else "loaded without its template"

for line in sys.stdin:
    asked = json.loads(line)
    if "ranks" in asked:
        with multiprocessing.get_context("fork").Pool(asked["ranks"]) as pool:
            print(json.dumps(pool.map(load, [asked["name"]] * asked["ranks"], 1)), flush=True)
    elif "revision_of" in asked:
        print(json.dumps(find_base(ModelConfig(name=asked["revision_of"])).options["revision"]), flush=True)
    else:
        print(json.dumps(load(asked["name"])), flush=True)
"""
SHARD = "model-00002-of-00002.safetensors"
_numbers = itertools.count()


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder, repositories = tmp_path_factory.mktemp("hub"), {}
    model = make_model()
    for name, share in {"whole": 2, "sharded": 0.7}.items():
        model.save_pretrained(folder / name, max_shard_size=int(4 * model.num_parameters() * share))
        make_tokenizer().save_pretrained(folder / name)
        repositories[name] = {file.name: file.read_bytes() for file in (folder / name).iterdir()}
    with serving(repositories, folder, CLIENT) as hub:
        yield hub


def uncached(hub, kind="sharded"):
    name = f"team/model-{next(_numbers)}"
    hub.repositories[name] = hub.repositories[kind]
    return name


@pytest.mark.parametrize(("kind", "file"), [("whole", "model.safetensors"), ("sharded", SHARD)])
def test_a_download_has_a_bar_and_a_later_load_prints_nothing(hub, kind, file):
    name = uncached(hub, kind)
    assert hub.ask(name=name) == "loaded"
    assert f"{file}: 100%" in hub.printed and "Loading weights" not in hub.printed
    assert (hub.ask(name=name), hub.printed, hub.downloads) == ("loaded", "", [])


def test_one_rank_fetches_and_the_others_find_the_files_in_the_cache(hub):
    hub.delay = 0.02  # so that ranks which asked at once would all find the cache empty
    answers = hub.ask(name=uncached(hub), ranks=3)
    hub.delay = 0
    assert answers == ["loaded"] * 3
    assert [each.split()[0] for each in hub.requests if each.endswith(SHARD)] == ["HEAD", "GET"]
    assert hub.printed.count(f"{SHARD}:   0%") == 1


@pytest.mark.parametrize(
    ("status", "method", "file"),
    [
        (429, "HEAD", "/config.json"),
        (503, "GET", "/config.json"),
        (503, "HEAD", "chat_template.jinja"),
        (429, "GET", "chat_template.jinja"),
        (429, "HEAD", SHARD),
        (503, "GET", SHARD),
    ],
)
def test_a_busy_hub_is_asked_again_and_then_named(hub, status, method, file):
    name = uncached(hub)
    hub.fail(f"{method} .*{file}", status)
    message = hub.ask(name=name)
    assert f"(HTTP {status}), and did not supply {name}" in message and "spelling" not in message
    hub.fail(f"{method} .*{file}", status, times=3)
    assert hub.ask(name=name) == "loaded"


def test_only_a_whole_model_is_held_to_its_commit(hub):
    whole, adapter = uncached(hub), uncached(hub)
    hub.repositories[adapter] = hub.repositories[whole] | {"adapter_config.json": b"{}"}
    assert [hub.ask(revision_of=name) for name in (whole, adapter)] == [COMMIT, None]


def test_a_model_in_the_cache_needs_no_hub(hub):
    name = uncached(hub)
    hub.ask(name=name)
    hub.fail()
    assert hub.ask(name=name) == "loaded"
