"""`plan`, and `init` and `inspect` for a card that is not there. The models are config.json alone."""

import json
import re

import pytest
from transformers import AutoConfig

import looptrain
from benchmarks.plan_table import table
from benchmarks.synthetic import REAL_MODELS, model_config
from looptrain.cli import main
from looptrain.runs.stored import load_config
from tests.runs import ROOT
from tests.tiny import make_tokenizer, sums, write_jsonl


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("configs")
    for name, shape in REAL_MODELS.items():
        model_config(shape).save_pretrained(root / name)
    return {name: root / name for name in REAL_MODELS}


@pytest.fixture
def ways(folders, capsys):
    def planned(model, *flags):
        assert main(["plan", str(folders[model]), "--json", *map(str, flags)]) == 0
        return json.loads(capsys.readouterr().out)["ways"]

    return planned


def longest(ways, tuning):
    return max((way["max_length"] for way in ways if way["tuning"] == tuning), default=0)


def test_an_8b_on_one_card(ways):
    found = ways("Llama 3.1 8B", "--gpu", 24)
    assert (longest(found, "full"), longest(found, "QLoRA")) == (0, 131_072)
    for way in found:
        assert way["device_bytes"] + way["allowance_bytes"] <= 24 * 2**30
        config = looptrain.build_config({"model": {"name": "m"}, "data": {"path": "d"}}, way["settings"])
        assert config.data.max_length == way["max_length"]
        assert (config.train.offload is True) == ("offload" in way["savings"])
    # The host holds 256 KiB of inputs for each token, the embedding, and the libraries.
    way = next(way for way in found if way["tuning"] == "QLoRA" and "offload" in way["savings"])
    assert way["max_length"] == 131_072 and "offload_weights" not in way["savings"]
    assert way["host_bytes"] == pytest.approx(way["max_length"] * 2**18 + 128256 * 8192 + 3 * 2**30, rel=0.07)


def test_a_70b_on_two_cards(ways):
    found = ways("Llama 3.1 70B", "--gpu", 24, "--gpus", 2)
    assert longest(found, "QLoRA") >= 8192
    limited = ways("Llama 3.1 70B", "--gpu", 24, "--gpus", 2, "--host", 64)
    assert max(way["host_bytes"] for way in limited) <= 64 * 2**30
    assert 2048 <= longest(limited, "QLoRA") < longest(found, "QLoRA") and not longest(limited, "LoRA")


def test_full_tuning_is_sharded_over_several_cards(ways):
    assert not longest(ways("Llama 3.1 8B", "--gpu", 80), "full")
    first, *_ = ways("Llama 3.1 8B", "--gpu", 80, "--gpus", 4)
    assert (first["tuning"], first["settings"]["train.sharding"]) == ("full", "fsdp")


def test_a_large_mixture_fits_without_an_adapter_on_its_experts(tmp_path, capsys):
    AutoConfig.for_model("gpt_oss").save_pretrained(tmp_path)  # the default is the 120B
    assert main(["plan", str(tmp_path), "--gpu", "24GiB", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["ways"]
    assert longest(found, "QLoRA without experts") >= 4096 and not longest(found, "QLoRA")


def test_attention_that_keeps_its_scores_allows_no_long_rows(tmp_path, capsys):
    AutoConfig.for_model("bloom", hidden_size=1024, n_head=16, n_layer=24).save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), "--gpu", "24", "--json"]) == 0
    # One layer's scores in fp32 and in bf16 would fill the card at 16,384 tokens.
    assert 4096 < longest(json.loads(capsys.readouterr().out)["ways"], "LoRA") < 16_384


def test_the_table_and_the_refusals(folders, capsys):
    assert main(["plan", str(folders["Llama 3.1 8B"] / "config.json"), "--gpu", "24GB"]) == 0
    assert re.search(r'QLoRA +131,072 .* model.quantization = "nf4"', capsys.readouterr().out)
    assert main(["plan", str(folders["Llama 3.1 70B"]), "--gpu", "4"]) == 2
    assert "does not fit on 1 x 4 GB in any way" in capsys.readouterr().err
    for flags in ["--gpu", "nan"], ["--gpu", "0"], ["--gpu", "24", "--gpus", "0"], []:
        with pytest.raises(SystemExit):
            main(["plan", "any", *flags])
        assert "--gpu" in capsys.readouterr().err


def test_init_and_inspect_size_a_run_for_another_card(folders, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model_config(REAL_MODELS["Llama 3.1 8B"]).save_pretrained("model")
    make_tokenizer().save_pretrained("model")
    write_jsonl(tmp_path / "rows.jsonl", sums(40))
    for card, quantization in ("40", "none"), ("12", "nf4"):
        assert main(["init", "rows.jsonl", "--model", "model", "--gpu", card, "--out", f"{card}.toml"]) == 0
        assert load_config(f"{card}.toml").model.quantization == quantization
    capsys.readouterr()
    assert main(["inspect", "--config", "40.toml", "--gpu", "12", "--gpus", "2", "--json"]) == 0
    memory = json.loads(capsys.readouterr().out)["memory"]
    assert (memory["device"], memory["available_bytes"]) == ("cuda", 12 * 2**30)
    assert "sharding" in memory["savings"] and memory["needed_bytes"] <= memory["available_bytes"]


def test_init_for_weights_on_the_host(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model_config(REAL_MODELS["Llama 3.1 70B"]).save_pretrained("model")
    make_tokenizer().save_pretrained("model")
    command = ["init", str(write_jsonl(tmp_path / "rows.jsonl", sums(40))), "--model", "model", "--gpu", "24"]
    assert main([*command, "--host", "32"]) == 2
    assert re.search(r"It would fit with 3\d\.\d GiB of free host memory", capsys.readouterr().err)
    assert main(command) == 0
    assert (load_config("rows.toml").eval.samples, load_config("rows.toml").eval.forgetting) == (0, False)


def test_the_docs_table_is_todays():
    assert table() in (ROOT / "docs/memory.md").read_text(encoding="utf-8"), (
        "run python -m benchmarks.plan_table"
    )
