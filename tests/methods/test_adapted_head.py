"""An adapter on the head and on one projection alone trains in fp32, whatever the method."""

import pytest

import looptrain
from tests.methods.cases import CASES
from tests.runs import LORA, final_weights

ONE_OF_EACH = {settings["name"]: case for case, settings in reversed(CASES.items())}


@pytest.mark.parametrize("case", ONE_OF_EACH.values())
def test_the_head_and_one_projection_learn(method_run, tmp_path, case):
    changes = LORA | {"lora.targets": ["q_proj", "lm_head"], "train.max_steps": 2}
    result = looptrain.train(method_run(case, tmp_path / "run", changes))
    learnt = [
        name for name, weight in final_weights(result.output_dir).items() if "_B" in name and weight.any()
    ]
    assert len(learnt) == 3 and not result.summary["fallbacks"]
