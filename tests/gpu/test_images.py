"""Images in the card's own precision, against the same run in fp32 on the CPU."""

import pytest

import looptrain
from tests.gpu.card import grid
from tests.runs import LORA, curve

CASES = {"qwen3_vl": {}, "gemma3": {}, "idefics3": {"images.train_tower": True}}


@pytest.mark.parametrize("family", grid(CASES, h100=["qwen3_vl", "gemma3"], t4=["idefics3"]))
def test_a_first_step_and_its_answers(image_run, card, tmp_path, family):
    one = LORA | CASES[family] | {"train.max_steps": 1, "train.compile": False, "train.global_batch_size": 6}
    on_device = {"train.device": "cuda", "train.precision": card.precision}
    on_device |= {"data.eval_path": str(tmp_path / "run.jsonl"), "eval.samples": 2, "eval.max_new_tokens": 3}
    result = looptrain.train(image_run(family, one, on_device))
    assert result.summary["fallbacks"] == {} and result.summary["skipped_steps"] == 0
    assert (tmp_path / "run/predictions.safetensors").exists()
    with card.on_the_host():
        looptrain.train(image_run(family, one, name="exact"))
    for key, tolerance in ("train/loss", 0.01), ("train/grad_norm", 0.05):
        assert curve(tmp_path / "run", key) == pytest.approx(curve(tmp_path / "exact", key), rel=tolerance)
