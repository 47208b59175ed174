"""An adapter on the head and on one projection alone trains in fp32, whatever the method."""

import pytest

import looptrain
from looptrain.kernels import linear
from tests.methods.cases import CASES
from tests.runs import LORA, final_weights

ONE_OF_EACH = {settings["name"]: case for case, settings in reversed(CASES.items())}


@pytest.mark.parametrize("case", ["sft", *ONE_OF_EACH.values()])
def test_the_head_and_one_projection_learn(tiny_run, method_run, tmp_path, monkeypatch, case):
    """On the path that AMD's AVX2 processors take for a large head and few rows."""
    for name, value in {"IS_AMD": True, "_CPU": {}, "_LARGE_WEIGHT": 0, "_FEW_ROWS": 256}.items():
        monkeypatch.setattr(linear, name, value)
    monkeypatch.setattr(linear, "MAX_PACKED_BYTES", 0)
    changes = LORA | {"lora.targets": ["q_proj", "lm_head"], "train.max_steps": 2}
    result = looptrain.train(
        tiny_run(changes) if case == "sft" else method_run(case, tmp_path / "run", changes)
    )
    learnt = [
        name for name, weight in final_weights(result.output_dir).items() if "_B" in name and weight.any()
    ]
    assert len(learnt) == 3 and not result.summary["fallbacks"]
