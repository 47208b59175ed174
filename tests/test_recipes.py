"""Each file in configs/, on a tiny model of its architecture and synthetic rows of its shape.

Each runs in fp32 on the CPU, and on a card in that card's own precision.
"""

import csv
import json
import math
import runpy

import datasets
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import looptrain
from looptrain.kernels import linear
from looptrain.methods import METHODS
from looptrain.model.quantization import keep_trainable_layout
from tests.methods.cases import rows_for
from tests.reference import mean_loss
from tests.runs import QUIET, ROOT, curve, planned
from tests.tiny import TEMPLATE, save_model, sums, write_jsonl


def message_trees(folder):
    rows = []
    for tree, row in enumerate(sums(20)):
        turns = [
            ("prompter", row["prompt"], None),
            ("assistant", row["completion"], f"{tree}-0"),
            ("assistant", "No idea.", f"{tree}-0"),
        ]
        for n, (role, text, parent) in enumerate(turns):
            rows.append(
                {
                    "message_id": f"{tree}-{n}",
                    "parent_id": parent,
                    "message_tree_id": f"{tree}-0",
                    "role": role,
                    "text": text,
                }
            )
    return write_jsonl(folder / "rows.jsonl", rows)


def pairs(folder):
    (folder / "rows.json").write_text(json.dumps(sums(24)))
    return folder / "rows.json"


def tokenized(folder):
    rows = [[3 + (start + n) % 20 for n in range(32)] for start in range(40)]
    columns = {"input_ids": rows, "attention_mask": [[1] * 32] * 40, "labels": rows}
    datasets.Dataset.from_dict(columns).save_to_disk(folder / "rows")
    return folder / "rows"


def sharegpt(folder):
    rows = [
        {
            "conversations": [
                {"from": "human", "value": row["prompt"]},
                {"from": "gpt", "value": row["completion"]},
            ]
        }
        for row in sums(360)
    ]
    return write_jsonl(folder / "rows.jsonl", rows)


def alpaca(folder):
    kinds = ["brainstorming", "other"] * 12
    rows = [
        {"instruction": row["prompt"], "input": "", "output": row["completion"], "category": kind}
        for row, kind in zip(sums(24), kinds, strict=True)
    ]
    return write_jsonl(folder / "rows.jsonl", rows)


RECIPES = {
    "phi2-oasst-qlora": ("phi", None, message_trees, {}),
    "distilgpt2-low-memory": ("gpt2", None, pairs, {"train.max_steps": 12}),
    "falcon-qlora-merge": ("falcon", None, tokenized, {}),
    "tinyllama-sharegpt-lora": ("llama", TEMPLATE, sharegpt, {"train.warmup": 1}),
    "llama3-alpaca-qlora": ("llama", TEMPLATE, alpaca, {}),
    "llama3-8b-64k": ("llama", TEMPLATE, pairs, {"data.max_length": 2048, "train.max_steps": 3}),
    "llama3-70b-two-cards": ("llama", TEMPLATE, pairs, {"data.max_length": 2048, "train.epochs": 2}),
    "demo": ("llama", TEMPLATE, lambda _: ROOT / "configs/demo.csv", {"train.max_steps": 3}),
}
METHOD_RECIPES = sorted(METHODS.keys() - {"sft"})
ON_THE_CPU = {"train.device": "cpu", "train.precision": "fp32"}
ON_THE_CARD = {"train.device": "cuda", "train.precision": "auto", "train.max_steps": 2}


def stock_base(config, dtype):
    """The base model as Transformers loads it. The dtype matters, since 4-bit weights are rounded from it."""
    options = {}
    if config.model.quantization == "nf4":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=config.model.double_quant
        )
    model = AutoModelForCausalLM.from_pretrained(config.model.name, dtype=dtype, device_map="cpu", **options)
    keep_trainable_layout(model)
    return model


def answers_in(name):
    if name == "demo":
        with (ROOT / "configs/demo.csv").open(encoding="utf-8", newline="") as file:
            return {row[-1] for row in csv.reader(file)}
    return {row["completion"] for row in sums(360)} | {"No idea."}


def recipe(name, tmp_path, changes, layers=2):
    architecture, template, rows, shorter = RECIPES[name]
    tied = architecture in ("gpt2", "falcon") or name.startswith("llama3-alpaca")
    shape = {"num_hidden_layers": layers, "max_position_embeddings": 2048, "tie_word_embeddings": tied}
    model = save_model(tmp_path / "base", architecture, template, **shape)
    overrides = {
        "model.name": str(model),
        "data.path": str(rows(tmp_path)),
        "train.output_dir": str(tmp_path / "run"),
    }
    overrides |= (
        shorter | {"eval.max_new_tokens": 4} | ({} if name.startswith("tinyllama") else {"log.trackers": []})
    )
    return looptrain.load_config(ROOT / f"configs/{name}.toml", overrides | changes)


def method_recipe(method, tiny_model, tmp_path, changes):
    rows = write_jsonl(tmp_path / "rows.jsonl", sums(17) if method == "grpo" else rows_for(method))
    overrides = QUIET | {"model.name": str(tiny_model()), "data.path": str(rows), "train.max_steps": 2}
    overrides |= {"train.output_dir": str(tmp_path / "run")}
    if method == "distill":
        overrides["method.teacher"] = str(tiny_model("qwen3"))
    if method == "grpo":
        # A random model is never right, and needs a reward that it can learn from.
        overrides["method.rewards"] = ["final_number", lambda completion_ids: list(map(sum, completion_ids))]
        overrides["method.max_new_tokens"] = 3
    config = looptrain.load_config(ROOT / f"configs/methods/{method}.toml", overrides | changes)
    assert config.method.name == method
    return config


def assert_took_two_steps(result, device, precision):
    choices, losses = result.summary["choices"], curve(result.output_dir)
    assert (choices["device"]["value"], choices["precision"]["value"]) == (device, precision)
    assert len(losses) == 2 and all(map(math.isfinite, losses))
    assert result.summary["fallbacks"] == {} and result.summary["skipped_steps"] == 0
    assert result.summary["verdict"] and list(result.final.glob("*.safetensors"))


def test_every_recipe_is_tested():
    assert {path.stem for path in (ROOT / "configs").glob("*.toml")} == set(RECIPES)
    assert sorted(path.stem for path in (ROOT / "configs/methods").glob("*.toml")) == METHOD_RECIPES


@pytest.mark.parametrize("name", RECIPES)
def test_recipe(name, tmp_path):
    config = recipe(name, tmp_path, ON_THE_CPU)
    result = looptrain.train(config)
    losses = curve(result.output_dir, "eval/loss")
    assert losses[-1] < losses[0] and len(curve(result.output_dir)) >= 2

    steps, held_out = planned(config)
    base, tolerance = stock_base(config, torch.float32), 1e-5
    assert curve(result.output_dir)[0] == pytest.approx(mean_loss(base, steps[0]), rel=tolerance)
    if config.lora:
        trained = PeftModel.from_pretrained(base, result.final)
    else:
        trained = AutoModelForCausalLM.from_pretrained(result.final)
    assert losses[-1] == pytest.approx(mean_loss(trained, held_out), rel=tolerance)
    if RECIPES[name][2] is not tokenized:
        tokenizer = AutoTokenizer.from_pretrained(result.final)
        targets = [each.input_ids[each.is_target] for each in steps[0]]
        assert {tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in targets} <= answers_in(
            name
        )

    assert result.summary["choices"]["packing"]["value"] == "tree"
    assert result.report.exists()
    if name == "falcon-qlora-merge":
        assert AutoModelForCausalLM.from_pretrained(result.output_dir / "merged").dtype.itemsize == 2


def test_the_agents_recipes(tmp_path, monkeypatch):
    """One after the other, as docs/agents.md has them."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    runpy.run_path("examples/calculator.py", run_name="__main__")
    short = ON_THE_CPU | {"train.max_steps": 2, "log.trackers": [], "data.eval_size": 2, "eval.samples": 0}
    # A random model is never right, and needs a reward that it can learn from.
    rewards = ["final_number", lambda completion_ids: list(map(sum, completion_ids))]
    stages = {
        "calculator-sft": {"model.name": str(save_model(tmp_path / "base", max_position_embeddings=2048))},
        "calculator": {"method.rewards": rewards, "method.max_new_tokens": 3},
    }
    assert {path.stem for path in (ROOT / "configs/agents").iterdir()} == stages.keys()
    for name, changes in stages.items():
        result = looptrain.train(looptrain.load_config(ROOT / f"configs/agents/{name}.toml", short | changes))
        assert_took_two_steps(result, "cpu", "fp32")
    # Both stages list the tool in the same words.
    prompts = [
        json.loads((tmp_path / f"runs/{name}/prompts.json").read_text())[0]["prompt"] for name in stages
    ]
    assert prompts[0][:380] == prompts[1][:380]


def test_lora_on_the_head_with_the_products_of_an_amd_cpu_without_avx512(tmp_path, monkeypatch):
    """Only a large weight takes them, so a tiny model would not even on such a CPU."""
    for name, value in {"IS_AMD": True, "_CPU": {}, "_LARGE_WEIGHT": 0}.items():
        monkeypatch.setattr(linear, name, value)
    config = recipe("llama3-alpaca-qlora", tmp_path, ON_THE_CPU | {"train.max_steps": 2})
    assert_took_two_steps(looptrain.train(config), "cpu", "fp32")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.cards("h100", "t4") if name == "phi2-oasst-qlora" else ())
        for name in RECIPES
    ],
)
def test_recipe_on_a_card(card, name, tmp_path):
    config = recipe(name, tmp_path, ON_THE_CARD, layers=1 if card.simulated else 2)
    result = looptrain.train(config)
    assert_took_two_steps(result, "cuda", card.precision)
    expected = mean_loss(stock_base(config, card.dtype), planned(config)[0][0])
    assert curve(result.output_dir)[0] == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("method", METHOD_RECIPES)
def test_method_recipe(method, tiny_model, tmp_path):
    result = looptrain.train(method_recipe(method, tiny_model, tmp_path, ON_THE_CPU))
    assert_took_two_steps(result, "cpu", "fp32")


@pytest.mark.parametrize("method", ["ipo", "simpo"])  # tests/gpu/test_methods.py has the others
def test_method_recipe_on_a_card(card, method, tiny_model, tmp_path):
    shallow = {"model.name": str(tiny_model(num_hidden_layers=1))} if card.simulated else {}
    result = looptrain.train(method_recipe(method, tiny_model, tmp_path, ON_THE_CARD | shallow))
    assert_took_two_steps(result, "cuda", card.precision)
