import json
import shutil

import pytest
import torch
from tokenizers import pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer

from looptrain.config.schema import ModelConfig
from looptrain.errors import InputError
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.gguf.write import write_gguf
from looptrain.export.programs import run_program
from looptrain.model.base import find_base
from looptrain.model.gguf import base as gguf_base
from tests.export.runs import FAMILIES, logits, needs, needs_gguf, save_family

pytestmark = needs_gguf

CHAT = [
    {"role": "user", "content": "It's 12345,  naïve: 日本"},
    {"role": "assistant", "content": "It is 7"},
    {"role": "user", "content": "What is 12 plus 5?"},
]


def as_gguf(folder, family):
    """The model, its tokenizer, and their GGUF file."""
    save_family(folder, family)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    prompts = [tokenizer.apply_chat_template(CHAT)["input_ids"]]
    server_tokenizer = LlamaCppTokenizer.as_trained(tokenizer, prompts, is_chat=True)
    write_gguf(folder, server_tokenizer, [0, 2], "F16", folder / "model.gguf")
    return model, tokenizer, folder / "model.gguf"


def location(name):
    return find_base(ModelConfig(name=str(name))).location


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return as_gguf(tmp_path_factory.mktemp("gguf"), "llama3")[2]


@pytest.fixture
def store(tmp_path, monkeypatch, file):
    """`store(place, *kinds)` adds a model with layers of those kinds to a store laid out as Ollama's."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()
    shutil.copyfile(file, tmp_path / "blobs" / "sha256-ab")

    def add(place, *kinds):
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": "sha256:ab"} for kind in kinds
        ]
        manifest = tmp_path / "manifests" / place
        manifest.parent.mkdir(parents=True)
        manifest.write_text(json.dumps({"layers": layers}))

    return add


@pytest.mark.parametrize("family", FAMILIES)
def test_a_gguf_base_is_the_model_that_it_was_made_from(tmp_path, family):
    original, tokenizer, file = as_gguf(tmp_path, family)
    folder = location(file)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert (logits(model) - logits(original)).abs().max() < 0.01
    assert model.config.rope_parameters == original.config.rope_parameters
    assert model.generation_config.eos_token_id == [0, 2]
    converted = AutoTokenizer.from_pretrained(folder)
    assert (
        converted.apply_chat_template(CHAT)["input_ids"] == tokenizer.apply_chat_template(CHAT)["input_ids"]
    )
    assert (converted.encode("a")[0] == 1) == (
        family in ("llama3", "mistral", "nemo")
    )  # whose chats have a BOS


def test_smollms_split_into_single_digits_survives(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(save_family(tmp_path, "stretched"))
    joined = tokenizer.encode("12 plus 100")
    splitters = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitters)
    write_gguf(tmp_path, LlamaCppTokenizer(tokenizer, False, False), [2], "F16", tmp_path / "model.gguf")
    converted = AutoTokenizer.from_pretrained(location(tmp_path / "model.gguf"))
    assert converted.encode("12 plus 100") == tokenizer.encode("12 plus 100") != joined


@needs("llama-quantize")
def test_a_k_quantized_base(tmp_path, file):
    run_program(["llama-quantize", file, tmp_path / "small.gguf", "Q4_K_M"])  # narrow rows fall back to Q5_0
    small, whole = (
        AutoModelForCausalLM.from_pretrained(location(name)) for name in (tmp_path / "small.gguf", file)
    )
    for rounded, weight in zip(small.parameters(), whole.parameters(), strict=True):
        assert (rounded - weight).norm() <= 0.06 * weight.norm()


def test_conversion_is_keyed_by_content(tmp_path, file, monkeypatch):
    first = location(file)
    copy = shutil.copyfile(file, tmp_path / "copy.gguf")
    with monkeypatch.context() as patch:
        patch.delattr(gguf_base, "read_model")
        assert location(copy) == first
    copy.write_bytes(file.read_bytes()[:-2] + b"\x00\x3c")
    assert location(copy) != first


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "cannot be read"),
        (lambda data: b"<html>", "not a GGUF file"),
        (lambda data: data[:500], "cannot be read"),
        (lambda data: data[:-500], "cannot be read"),
        (lambda data: data.replace(b"llama", b"alien"), "alien"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_no"), "up_proj"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, file, damage, message):
    (tmp_path / "bad.gguf").write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=f"model.name.*{message}"):
        location(tmp_path / "bad.gguf")


def test_a_missing_file_lists_those_beside_it(file):
    with pytest.raises(InputError, match="no file .*other.gguf.*model.gguf"):
        location(file.with_name("other.gguf"))


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("tiny", "registry.ollama.ai/library/tiny/latest"),
        ("Tiny3.2:3b", "registry.ollama.ai/library/tiny3.2/3b"),
        ("me/tiny:v1", "registry.ollama.ai/me/tiny/v1"),
        ("hf.co/Me/Tiny-GGUF:Q8_0", "hf.co/Me/Tiny-GGUF/Q8_0"),
    ],
)
def test_ollama_names(store, file, name, place):
    store(place, "model")
    assert location(f"ollama:{name}") == location(file)


def test_a_missing_ollama_model_lists_those_present(store):
    store("registry.ollama.ai/library/tiny/1b", "model")
    store("registry.ollama.ai/me/tuned/latest", "model", "adapter")
    with pytest.raises(InputError, match="present: me/tuned:latest, tiny:1b.*`ollama pull llama3.2:3b`"):
        location("ollama:llama3.2:3b")
    with pytest.raises(InputError, match="plus an adapter"):
        location("ollama:me/tuned")
