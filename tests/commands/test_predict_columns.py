"""`predict` builds the prompts that were trained, and leaves no input out by a guess."""

from looptrain.cli import main
from tests.commands.test_predict import arguments, prompts_for, trained
from tests.tiny import write_jsonl


def test_options_get_their_letters_without_an_answer(tiny_model, tmp_path, capsys):
    asked = {"question": "Loop?", "choices": ["hitch", "bowline"]}
    run = trained(tiny_model(), tmp_path, [asked | {"answer": 0}], {})
    [prompt] = prompts_for(run, write_jsonl(tmp_path / "new.jsonl", [asked]))
    assert "Loop?\n\nA. hitch\nB. bowline<|im_end|>" in prompt
    other = write_jsonl(tmp_path / "other.jsonl", [{"user": "k77", "message": "Which knot makes a loop?"}])
    assert main(arguments(run, other, tmp_path / "other.csv")) == 2
    assert "--columns prompt=" in capsys.readouterr().err


def test_a_run_on_winners_answers_prompts_alone(tiny_model, tmp_path):
    rows = [{"prompt": "Loop?", "response_a": "No.", "response_b": "Bowline.", "winner": "b"}]
    run = trained(tiny_model(), tmp_path, rows, {})
    [prompt] = prompts_for(run, write_jsonl(tmp_path / "new.jsonl", [{"prompt": "Join?"}]))
    assert prompt == "<|im_start|>user\nJoin?<|im_end|>\n<|im_start|>assistant\n"
