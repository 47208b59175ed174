"""A method that the package knows nothing of, on the loop as it is, against a naive loop."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoModelForCausalLM

import looptrain
from looptrain.config.schema import LoraConfig
from looptrain.model.lora import add_adapter
from tests import faults
from tests.methods import pairwise
from tests.reference import log_probs, wake_adapter
from tests.runs import curve, final_weights, launch_jobs, planned, settings
from tests.tiny import make_model

RATE, EPSILON = 1e-2, 1e-2  # with a large epsilon, AdamW's update keeps the size of the gradient in it
LAYOUTS = {
    "1 rank, 1 micro-batch": (1, 1, "none"),
    "1 rank, 3 micro-batches": (1, 3, "none"),
    "2 ranks, 1 micro-batch": (2, 1, "none"),
    "2 ranks, 3 micro-batches": (2, 3, "none"),
    "2 sharded ranks, 3 micro-batches": (2, 3, "fsdp"),
}


@pytest.fixture(scope="module")
def configs(tiny_model, sums_file, tmp_path_factory):
    """Finished runs. The first step has 7 pairs, and the second has 2."""
    root = tmp_path_factory.mktemp("pairwise")
    lora = LoraConfig(rank=4, targets=["all-linear", "lm_head"])
    wake_adapter(add_adapter(make_model(), lora, [])).save_pretrained(
        root / "adapter", save_embedding_layers=False
    )
    common = {
        "lora.adapter": str(root / "adapter"),
        "train.global_batch_size": 14,
        "train.schedule": "constant",
        "train.warmup": 0,
        "train.learning_rate": RATE,
        "train.eps": EPSILON,
        "train.max_grad_norm": 0,
    }
    made = {}
    for name, (_, micro_batches, sharding) in LAYOUTS.items():
        layout = {
            "train.gradient_accumulation_steps": micro_batches,
            "train.gradient_checkpointing": micro_batches > 1,
            "train.sharding": sharding,
        }
        made[name] = settings(tiny_model(), sums_file, root / name, common, layout)
    with faults.pairwise():
        for name in (name for name in made if LAYOUTS[name][0] == 1):
            looptrain.train(made[name])
    outcome = launch_jobs(2, [(made[name], "pairwise") for name in made if LAYOUTS[name][0] == 2], root)
    assert outcome.returncode == 0, outcome.stderr[-6000:]
    return made


def naive_loss(model, examples):
    def reward(example):
        with torch.no_grad(), model.disable_adapter():
            reference = log_probs(model, example).sum()
        return log_probs(model, example).sum() - reference

    pairs = zip(examples[::2], examples[1::2], strict=False)
    margins = torch.stack([reward(chosen) - reward(rejected) for chosen, rejected in pairs])
    return -F.logsigmoid(pairwise.BETA * margins).mean()


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_pairwise_loss_has_the_gradient_of_a_naive_loop(configs, name):
    config, folder = configs[name], configs[name].train.output_dir
    base = AutoModelForCausalLM.from_pretrained(config.model.name)
    model = PeftModel.from_pretrained(base, config.lora.adapter, is_trainable=True)
    trained = {
        key.replace(".default", ""): each for key, each in model.named_parameters() if each.requires_grad
    }
    optimizer = torch.optim.AdamW(trained.values(), RATE, eps=EPSILON, weight_decay=0)
    (steps, held_out), losses, norms = planned(config), [], []
    for examples in steps:
        loss = naive_loss(model, examples)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.get_total_norm([each.grad for each in trained.values()]).item())
        optimizer.step()
        optimizer.zero_grad()

    assert curve(folder, "train/passes")[0] == LAYOUTS[name][1]
    assert curve(folder) == pytest.approx(losses, rel=1e-4)
    assert curve(folder, "train/grad_norm") == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(final_weights(folder), trained, rtol=0, atol=RATE * 1e-3)
    assert curve(folder, "eval/loss")[-1] == pytest.approx(naive_loss(model, held_out).item(), rel=1e-4)


def test_the_methods_own_metrics_are_logged_and_no_perplexity(configs):
    folder = configs["2 ranks, 3 micro-batches"].train.output_dir
    assert curve(folder, "train/accuracy") == curve(
        configs["1 rank, 1 micro-batch"].train.output_dir, "train/accuracy"
    )
    assert (curve(folder, "train/accuracy")[0] * 7).is_integer() and len(curve(folder, "eval/accuracy")) == 2
    assert curve(folder, "train/perplexity") == []


def test_the_method_takes_under_40_lines():
    assert len(Path(pairwise.__file__).read_text().splitlines()) < 40
