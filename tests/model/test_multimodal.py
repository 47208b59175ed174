"""Multimodal checkpoints, tuned on text: only the decoder, under the names of the base's own class."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import looptrain
from looptrain import cli
from looptrain.config.schema import ModelConfig
from looptrain.model.base import find_base
from looptrain.model.load import load_model
from looptrain.model.policy import Policy
from looptrain.runs.result import load_result
from looptrain.runs.stored import StoredRun
from tests.reference import mean_loss, wake_adapter
from tests.runs import LORA, curve, final_weights, planned
from tests.tiny import MULTIMODAL, sums, write_jsonl

FAST = LORA | {"train.learning_rate": 1e-2}


@pytest.mark.parametrize("architecture", MULTIMODAL)
def test_only_the_decoder_is_loaded_and_checkpointed(tiny_model, architecture, capfd):
    settings = ModelConfig(name=str(tiny_model(architecture)))
    capfd.readouterr()
    model = load_model(find_base(settings), settings, "sdpa", torch.float32, torch.device("cpu"))
    assert capfd.readouterr().err == ""
    own = AutoModelForImageTextToText.from_pretrained(settings.name)
    assert type(model) is type(own)
    text = {name for name in own.state_dict() if name.startswith(("model.language_model.", "lm_head."))}
    assert model.state_dict().keys() == text < own.state_dict().keys()
    assert Policy(model, torch.float32, model.device).layers.modules == list(
        model.model.language_model.layers
    )


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("architecture", MULTIMODAL)
def test_train_eval_chat_and_merge(tiny_run, tiny_model, capsys, architecture):
    config = tiny_run(FAST, {"model.name": str(tiny_model(architecture)), "export.formats": ["merged"]})
    result, held_out = looptrain.train(config), planned(config)[1]
    before, after = curve(result.output_dir, "eval/loss")
    assert after < before - 0.1 and result.summary["fallbacks"] == {}

    own = AutoModelForImageTextToText.from_pretrained(config.model.name)
    assert mean_loss(own, held_out) == pytest.approx(before, rel=1e-5)
    assert mean_loss(peft.PeftModel.from_pretrained(own, result.final), held_out) == pytest.approx(
        after, rel=1e-5
    )
    merged = AutoModelForImageTextToText.from_pretrained(result.output_dir / "merged", dtype=torch.float32)
    assert mean_loss(merged, held_out) == pytest.approx(after, rel=1e-3)

    capsys.readouterr()
    assert (
        cli.main(["eval", str(result.output_dir), "--json", "--no-forgetting", "--max-new-tokens", "2"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["tuned"]["loss"] == pytest.approx(after, rel=1e-5)
    assert cli.main(["chat", str(result.output_dir), "--prompt", "Hi", "--max-new-tokens", "3"]) == 0


def test_an_adapter_of_the_text_only_class_loads_under_the_models_own_names(tiny_run, tiny_model, tmp_path):
    """The first release trained Qwen3.5 as that class, and other tools still do."""
    base = tiny_model("qwen3_5")
    targets = ["in_proj_qkv", "model.layers.1.mlp.up_proj"]
    causal = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(target_modules=targets)
    )
    wake_adapter(causal).save_pretrained(tmp_path / "adapter")
    config = tiny_run({"model.name": str(base), "lora.adapter": str(tmp_path / "adapter")})
    result = looptrain.train(config)
    assert curve(result.output_dir, "eval/loss")[0] == pytest.approx(
        mean_loss(causal, planned(config)[1]), rel=1e-5
    )
    assert all("language_model" in name for name in final_weights(result.output_dir))


@pytest.mark.parametrize("architecture", ["gemma4_text", "gemma4"])
def test_an_added_token_has_the_same_per_layer_embedding_at_every_load(
    tiny_run, tiny_model, tmp_path, architecture
):
    base = tiny_model(architecture, vocab_size=259, vocab_size_per_layer_input=259)
    rows = [row | {"completion": "<yes>" + row["completion"]} for row in sums(23)]
    changes = {"model.name": str(base), "model.added_tokens": ["<yes>"], "export.formats": ["merged"]}
    config = tiny_run(FAST, changes, {"data.path": str(write_jsonl(tmp_path / "a.jsonl", rows))})
    result, held_out = looptrain.train(config), planned(config)[1]
    stock = AutoModelForCausalLM.from_pretrained(base)
    stock.resize_token_embeddings(260)
    loaded = [
        load_result(StoredRun(result.output_dir)).model,
        peft.PeftModel.from_pretrained(stock, result.final),
        AutoModelForCausalLM.from_pretrained(result.output_dir / "merged", dtype=torch.float32),
    ]
    after = curve(result.output_dir, "eval/loss")[-1]
    assert [mean_loss(each, held_out) for each in loaded] == pytest.approx([after] * 3, rel=1e-3)
