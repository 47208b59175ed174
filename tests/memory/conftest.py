import pytest

from tests.methods.cases import EXACT, GRPO, rows_for
from tests.runs import settings
from tests.tiny import sums, write_jsonl

METHODS = {"sft": {}, "dpo": {"name": "dpo"}, "grpo": GRPO | {"beta": 0.5}}


@pytest.fixture(scope="session")
def deep_run(tiny_model):
    """`deep_run(method, folder, changes)` is a config. Its three layers take turns in the two buffers."""

    def config(method, folder, *changes, architecture="llama"):
        rows = sums(17) if method == "sft" else rows_for(method, f"{folder}.journal")
        own = {f"method.{key}": value for key, value in METHODS[method].items()}
        model = tiny_model(architecture, num_hidden_layers=3)
        return settings(model, write_jsonl(folder.with_suffix(".jsonl"), rows), folder, EXACT, own, *changes)

    return config
