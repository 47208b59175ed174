"""A template whose answers end in something that the model has no token for."""

import pytest

import looptrain
from tests.runs import LORA
from tests.tiny import TEMPLATE


def test_training_stops_and_the_remedy_gives_a_stop_token(tiny_run, tmp_path):
    (tmp_path / "own.jinja").write_text(TEMPLATE.replace("<|im_end|>", "<done>"))
    settings = LORA | {"model.chat_template": str(tmp_path / "own.jinja"), "train.max_steps": 1}
    with pytest.raises(looptrain.InputError, match=r'model.added_tokens = \["<done>"\]'):
        looptrain.train(tiny_run(settings))
    result = looptrain.train(tiny_run(settings, {"model.added_tokens": ["<done>"]}))
    assert '"stop_trained": 1.0' in (result.output_dir / "preflight.json").read_text()
