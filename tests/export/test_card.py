import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from looptrain.config.load import build_config
from looptrain.runs.card import card_for_merged, write_card
from looptrain.runs.summary import Summary

SUMMARY = {
    "status": "finished",
    "step": 30,
    "total_steps": 40,
    "final_step": 20,
    "first_eval": {"step": 0, "eval/loss": 2.5, "eval/exact_match": 0.0},
    "best_eval": {"step": 20, "eval/loss": 1.25, "eval/exact_match": 0.5},
    "last_eval": {"step": 30, "eval/loss": 1.75, "eval/exact_match": 0.25},
    "choices": {"precision": {"value": "bf16", "reason": "native"}},
}
PREFLIGHT = {
    "rows": 100,
    "train_examples": 95,
    "dropped": {"no target": 2, "empty": 1},
    "warnings": ["row text"],
}


def card(folder, tables, summary=SUMMARY):
    write_card(folder, build_config(tables), Summary(looptrain_format=1, **summary), PREFLIGHT, False)
    return ModelCard.load(folder / "README.md")


def test_card_has_the_base_the_data_the_settings_and_the_kept_steps_results(tmp_path):
    made = card(
        tmp_path, {"model": {"name": "some/base"}, "lora": {"rank": 4}, "data": {"path": "some/rows"}}
    )
    assert (made.data.base_model, made.data.datasets, made.data.library_name) == (
        "some/base",
        ["some/rows"],
        "peft",
    )
    for row in (
        "| loss | 2.5 | 1.25 |",
        "| exact_match | 0 | 0.5 |",
        "| dropped | 3 |",
        "| lora.rank | `4` |",
        '| train.precision | `"bf16"` |',
        "| train.learning_rate | `0.0002` |",
    ):
        assert row in made.text


def test_card_has_no_local_folder_and_no_text_from_the_data(tmp_path):
    tables = {
        "model": {"name": str(tmp_path / "base"), "chat_template": r"C:\Users\private\chat.jinja"},
        "lora": {"adapter": "~/private/earlier"},
        "data": {"path": str(tmp_path / "rows.csv"), "system": "private words"},
        "train": {"output_dir": str(tmp_path / "run"), "init_from": "/home/private/checkpoints/step-4"},
    }
    made = card(tmp_path, tables, SUMMARY | {"first_eval": None, "best_eval": None, "last_eval": None})
    assert not [text for text in (tmp_path.name, "private", "row text") if text in made.content]
    assert (made.data.base_model, made.data.datasets) == (None, None)
    assert "`rows.csv`" in made.text and "not evaluated" in made.text


def test_names_stay_text_when_the_card_is_rendered(tmp_path):
    name = "<img src=x> [a](b) *c* _d_ `e` &amp;"
    tables = {
        "model": {"name": f"/models/{name}", "added_tokens": ["`<b>|"]},
        "data": {"path": f"/rows/{name}.csv"},
        "train": {"output_dir": f"/runs/{name}\n# \x1b[31m"},
    }
    made = card(tmp_path, tables)
    blocks = MarkdownIt().enable("table").parse(made.text)
    spans = [span for block in blocks for span in block.children or ()]
    assert {span.type for span in spans} == {"text", "code_inline"}
    shown = [span.content for span in spans]
    assert shown[0] == rf"{name}\n# \x1b[31m"
    assert name in shown and f"{name}.csv" in shown and '["`<b>|"]' in shown


def focal(log_probs):
    return -log_probs


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("/home/private/mine.py:focal", "mine.py:focal"),
        ("private/mine.py:focal", "mine.py:focal"),
        (focal, "focal"),
    ],
)
def test_a_users_method_is_named_without_its_folder_and_its_text_settings(tmp_path, name, shown):
    tables = {
        "model": {"name": "some/base"},
        "data": {"path": "some/rows"},
        "method": {"name": name, "gamma": 2.5, "table": "/home/private/weights.json"},
        "train": {"callbacks": ["/home/private/mine.py:enough"]},
    }
    made = card(tmp_path, tables)
    assert made.data.tags == ["looptrain", "focal"] and "private" not in made.content
    for text in f'| method.name | `"{shown}"` |', "| method.gamma | `2.5` |", '["mine.py:enough"]':
        assert text in made.text


@pytest.mark.parametrize("multimodal", [False, True])
def test_the_card_of_a_merged_model_keeps_the_users_edits(tmp_path, multimodal):
    config = build_config({"model": {"name": "some/base"}, "lora": {}, "data": {"path": "some/rows"}})
    (tmp_path / "adapter_config.json").write_text('{"use_dora": true}')
    write_card(tmp_path, config, Summary(looptrain_format=1, **SUMMARY), PREFLIGHT, multimodal)
    written = (tmp_path / "README.md").read_text()
    assert "vLLM" in written
    merged = card_for_merged(f"{written}My note.\n", tmp_path, config, multimodal)
    assert merged.endswith("My note.\n") and "peft" not in merged and "vLLM" not in merged
    edited = card_for_merged(written.replace("model = ", "mine = "), tmp_path, config, multimodal)
    assert "mine = " in edited and "The adapter is merged" in edited
