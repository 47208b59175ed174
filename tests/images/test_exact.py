"""The loss and the gradient on images equal those of the model's own forward pass with pixels."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText

import looptrain
from tests.images.families import CHATS, FAMILIES, naive_loss, saved_processor
from tests.reference import relative_error
from tests.runs import LORA, curve, final_weights, launch_jobs, summary

# With so large an epsilon, AdamW's one step subtracts the gradient itself from the weights.
ONE_STEP = {"train.learning_rate": 1e8, "train.eps": 1e8, "train.max_grad_norm": 0, "train.warmup": 0}
ONE_STEP |= {"train.global_batch_size": len(CHATS)}
ON_THE_OLDEST = "qwen3_vl", "gemma3"
TOWER = {"images.train_tower": True}


def assert_as_naive(config):
    folder = Path(config.train.output_dir)
    model, trained = map(AutoModelForImageTextToText.from_pretrained, (config.model.name, folder / "final"))
    loss = naive_loss(model, saved_processor(folder / "final", config.model.name), CHATS, folder.parent)
    loss.backward()
    assert curve(folder) == pytest.approx([loss.item()], rel=1e-5)
    parts = {True: ([], []), False: ([], [])}  # the decoder's and the tower's gradients
    for (name, before), after in zip(model.named_parameters(), trained.parameters(), strict=True):
        found, expected = parts["language_model" in name or "text_model" in name or "lm_head" in name]
        found.append((before - after).flatten())
        expected.append((torch.zeros_like(before) if before.grad is None else before.grad).flatten())
    decoder, tower = ([*map(torch.cat, parts[is_decoder])] for is_decoder in (True, False))
    assert relative_error(*decoder) < 1e-4
    assert relative_error(*tower) < 1e-4 if config.images.train_tower else not tower[0].any()


@pytest.mark.parametrize(
    "family",
    [pytest.param(each, marks=[pytest.mark.oldest] if each in ON_THE_OLDEST else []) for each in FAMILIES],
)
def test_the_tree_equals_a_naive_loop(image_run, family):
    config = image_run(family, ONE_STEP)
    result = looptrain.train(config)
    assert result.summary["choices"]["packing"]["value"] == "tree" and not result.summary["fallbacks"]
    assert_as_naive(config)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_vl", TOWER | {"train.packing": "padded", "train.gradient_checkpointing": True}),
        ("qwen3_vl", {"train.packing": "flat"}),
        ("gemma3", {"train.packing": "padded", "images.cache_gb": 0}),
        ("gemma4", TOWER | {"train.micro_batch_tokens": 100}),
    ],
)
def test_other_layouts_and_a_trained_tower_equal_it_too(image_run, family, changes):
    config = image_run(family, ONE_STEP, changes)
    looptrain.train(config)
    assert_as_naive(config)


@pytest.mark.slow
def test_two_ranks_equal_it_too(image_run, tmp_path):
    """With a micro-batch for each row, one rank has a pass without any image."""
    apart, fsdp = {"train.gradient_accumulation_steps": 3}, {"train.sharding": "fsdp"}
    cases = [(family, fsdp if at % 2 else {}) for at, family in enumerate(FAMILIES)]
    cases += [("llava", TOWER | apart), ("idefics3", TOWER | apart | fsdp), ("qwen3_vl", apart | fsdp)]
    configs = [image_run(family, ONE_STEP, own, name=f"run{at}") for at, (family, own) in enumerate(cases)]
    adapter = ONE_STEP, TOWER, apart, LORA
    sharded, alone = (
        image_run("llava", *adapter, fsdp, name="sharded"),
        image_run("llava", *adapter, name="alone"),
    )
    done = launch_jobs(2, [*configs, sharded], tmp_path)
    assert done.returncode == 0, done.stderr
    expected = final_weights(looptrain.train(alone).output_dir)
    torch.testing.assert_close(final_weights(sharded.train.output_dir), expected, rtol=1e-3, atol=1e-5)
    for config in configs:
        assert summary(config.train.output_dir)["choices"]["processes"]["value"] == 2
        assert_as_naive(config)
