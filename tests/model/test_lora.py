"""Each kind of adapter trains as stock PEFT does in a naive loop, and reloads from final/ with its loss."""

import shutil

import peft
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import looptrain
from looptrain.model.lora import add_adapter
from looptrain.model.quantization import keep_trainable_layout
from tests.reference import mean_loss, naive_training
from tests.runs import LORA, curve, final_weights, planned
from tests.tiny import sums, write_jsonl

FAST = LORA | {"train.learning_rate": 1e-2, "train.schedule": "constant", "train.warmup": 0}
ENDS = ["q_proj", "lm_head", "embed_tokens"]
LINEAR_LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def assert_trains_as_stock_peft(config, result, peft_options, steps=3, tolerance=1e-3, **loading):
    """Compare with PEFT's own adapter in a naive loop. Only the random start is taken from looptrain."""
    bases = [AutoModelForCausalLM.from_pretrained(config.model.name, **loading) for _ in range(2)]
    torch.manual_seed(config.train.seed)
    start = dict(add_adapter(bases[0], config.lora, []).named_parameters())
    options = {"r": 4, "lora_alpha": config.lora.alpha, "target_modules": LINEAR_LAYERS} | peft_options
    stock = peft.get_peft_model(bases[1], peft.LoraConfig(task_type="CAUSAL_LM", **options))
    keep_trainable_layout(stock)
    for name, weight in stock.named_parameters():
        if ".lora_" in name:
            weight.data = start[name].data
    losses, norms = zip(*naive_training(stock, planned(config)[0][:steps], 1e-2), strict=True)
    assert curve(result.output_dir)[:steps] == pytest.approx(losses, rel=tolerance)
    assert curve(result.output_dir, "train/grad_norm")[:steps] == pytest.approx(norms, rel=10 * tolerance)


def assert_reloads(config, tolerance=1e-5, **loading):
    result = looptrain.train(config)
    base = AutoModelForCausalLM.from_pretrained(config.model.name, **loading)
    keep_trainable_layout(base)
    if len(tokenizer := AutoTokenizer.from_pretrained(result.final)) > base.config.vocab_size:
        base.resize_token_embeddings(len(tokenizer))
    reloaded = PeftModel.from_pretrained(base, result.final)
    before, after = curve(result.output_dir, "eval/loss")
    assert after < before - 0.05
    assert mean_loss(reloaded, planned(config)[1]) == pytest.approx(after, rel=tolerance)
    assert result.summary["choices"]["packing"]["value"] == "tree"
    return result, reloaded


@pytest.mark.parametrize(
    ("method", "peft_options", "tied"),
    [
        ({"lora.dora": True}, {"use_dora": True}, False),
        ({"lora.targets": ENDS, "lora.rslora": True}, {"target_modules": ENDS, "use_rslora": True}, False),
        ({"lora.targets": ENDS}, {"target_modules": ENDS}, True),
        ({"lora.train_modules": ["lm_head", "norm"]}, {"modules_to_save": ["lm_head", "norm"]}, True),
    ],
    ids=["dora", "rslora and targets", "tied targets", "tied train_modules"],
)
def test_adapters(tiny_run, tiny_model, method, peft_options, tied):
    config = tiny_run(FAST, method, {"model.name": str(tiny_model(tie_word_embeddings=tied))})
    result, _ = assert_reloads(config)
    assert_trains_as_stock_peft(config, result, peft_options)


@pytest.mark.parametrize(
    ("kind", "double"), [pytest.param("nf4", True, marks=pytest.mark.oldest), ("fp4", False), ("int8", False)]
)
def test_quantized_bases(tiny_run, kind, double):
    four_bit = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": double}
    quantization = BitsAndBytesConfig(**({"load_in_8bit": True} if kind == "int8" else four_bit))
    config = tiny_run(FAST, {"model.quantization": kind, "model.double_quant": double})
    result, _ = assert_reloads(config, 2e-3 if kind == "int8" else 1e-5, quantization_config=quantization)
    # int8 rounds the activations differently in each micro-batch layout, so later steps drift apart.
    steps, tolerance = (1, 2e-3) if kind == "int8" else (3, 1e-3)
    assert_trains_as_stock_peft(config, result, {}, steps, tolerance, quantization_config=quantization)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("tied", "vocabulary"),
    [(False, 259), (True, 259), (False, 272)],
    ids=["grown", "grown and tied", "spare rows"],
)
def test_an_added_token_trains_and_survives(tiny_run, tiny_model, tmp_path, tied, vocabulary):
    rows = [row | {"completion": "<yes>" + row["completion"]} for row in sums(23)]
    base = tiny_model(tie_word_embeddings=tied, vocab_size=vocabulary)
    changes = {
        "model.name": str(base),
        "model.added_tokens": ["<yes>"],
        "data.path": str(write_jsonl(tmp_path / "a.jsonl", rows)),
    }
    _, reloaded = assert_reloads(tiny_run(FAST, changes))
    original = AutoModelForCausalLM.from_pretrained(base).get_input_embeddings().weight
    old, new = reloaded.get_input_embeddings()(torch.tensor([70, 259]))
    assert torch.equal(old, original[70])
    assert (new - (original[259] if vocabulary > 259 else original.mean(0))).abs().max() > 1e-2


def test_a_target_that_matches_nothing_lists_the_names(tiny_run, tiny_model):
    config = tiny_run({"model.name": str(tiny_model("phi")), "lora.targets": ["q_proj", "o_proj"]})
    with pytest.raises(
        looptrain.InputError, match="no 'o_proj'. It has: dense, embed_tokens, fc1, fc2, k_proj"
    ):
        looptrain.train(config)


def test_continuing_from_an_adapter_and_from_one_that_lacks_a_weight(tiny_run, tmp_path):
    first = looptrain.train(tiny_run(FAST, name="first"))
    second, _ = assert_reloads(tiny_run({"lora.adapter": str(first.final), "train.learning_rate": 1e-2}))
    assert curve(second.output_dir, "eval/loss")[0] == pytest.approx(
        curve(first.output_dir, "eval/loss")[-1], rel=1e-6
    )
    assert final_weights(second.output_dir).keys() == final_weights(first.output_dir).keys()

    file = shutil.copytree(first.final, tmp_path / "short") / "adapter_model.safetensors"
    save_file({name: weight.clone() for name, weight in list(load_file(file).items())[1:]}, file)
    with pytest.raises(looptrain.InputError, match="missing adapter keys"):
        looptrain.train(tiny_run({"lora.adapter": str(file.parent)}, name="third"))
