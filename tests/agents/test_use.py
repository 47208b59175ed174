"""An agent's run as a user meets it: its rows, its options, and the commands after it."""

import json
import shutil
from unittest.mock import patch

import pytest
from transformers import AutoTokenizer

import looptrain
from looptrain.cli import main
from looptrain.errors import InputError
from looptrain.rollouts.episodes import Episode
from looptrain.runs.history import read_lines, with_initial_answers
from tests.agents import kit
from tests.agents.cases import KIT, agent_run, journal
from tests.runs import QUIET, ROOT, curve, summary
from tests.tiny import write_jsonl

ALONE = {"eval.samples": 1, "method.rewards": [], "method.tools": []}


@pytest.fixture(scope="module")
def finished(caller, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent") / "run"
    return looptrain.train(agent_run(caller(), folder, {"eval.samples": 2, "lora.rank": 4})).output_dir


def without_rows(model, folder, changes):
    keys = {
        "model.name": str(model),
        "train.output_dir": str(folder),
        "train.max_steps": 2,
        "data.eval_size": 5,
    }
    method = {
        "method.name": "grpo",
        "method.group_size": 3,
        "method.max_turns": 3,
        "method.max_new_tokens": 200,
    }
    return looptrain.build_config({}, QUIET | keys | method | changes)


def test_the_report_and_the_verdict_have_whole_episodes(finished):
    [sample, _] = read_lines(finished / "samples.jsonl")[-1]["samples"]
    assert "Reach " in sample["prompt"] and "You can call these tools" in sample["prompt"]
    assert sample["episode"].startswith("assistant") and "reward" in sample
    page = (finished / "report.html").read_text()
    assert "Episodes of held-out prompts" in page and "Tool failures" in page
    assert summary(finished)["comparison"]["tuned"]["scores"]["reward"] and curve(
        finished, "train/rewards/Counter"
    )
    assert [
        tool["function"]["name"]
        for tool in json.loads((finished / "final/prompting.json").read_text())["tools"]
    ] == ["double", "add"]


def test_eval_and_predict_play_the_episodes_of_the_last_evaluation(finished, tmp_path):
    rows = looptrain.load(finished).evaluate(forgetting=False).row_results
    samples = read_lines(finished / "samples.jsonl")[-1]["samples"]
    assert [(row["episode"], row["reward"]) for row in rows] == [
        (each["episode"], each["reward"]) for each in samples
    ]
    given = read_lines_of(finished.with_suffix(".jsonl"))
    file = write_jsonl(tmp_path / "rows.jsonl", [given[row["row"] - 1] for row in rows])
    command = ["predict", str(finished), "--data", str(file), "--out", str(tmp_path / "out.jsonl")]
    assert main([*command, "--max-new-tokens", "300"]) == 0
    found = [(row["episode"], row["prediction"]) for row in read_lines_of(tmp_path / "out.jsonl")]
    assert found == [(row["episode"], row["answer"]) for row in rows]


def read_lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_chat_runs_the_calls(finished, capsys):
    assert (
        main(["chat", str(finished), "--prompt", "Go.", "--temperature", "1", "--seed", "1", "--base"]) == 0
    )
    out, err = capsys.readouterr()
    assert "Reach " in err and "<tool_call>" in out and ("\nadd: " in err or "\ndouble: 4" in err)


def test_another_users_tools_do_not_run_until_they_are_trusted(finished, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LOOPTRAIN_CACHE", str(tmp_path / "cache"))
    shutil.copytree(finished, run := tmp_path / "run")
    file = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": [{"role": "user", "content": "Go."}]}])
    predict = ["predict", "--data", str(file), "--out", str(tmp_path / "out.jsonl")]
    with monkeypatch.context() as patched:
        patched.setattr("looptrain.user_code._run", lambda _: pytest.fail("the file was run"))
        for name, *flags in ["chat", "--prompt", "Go."], ["eval"], predict:
            assert main([name, str(run), *flags]) == 2
            assert f"method.tools: {KIT}:double" in capsys.readouterr().err
    assert main([predict[0], str(run), *predict[1:], "--trust-code"]) == 0


def test_an_environment_makes_its_own_tasks_one_for_each_group(caller, tmp_path):
    steps = []

    def noting(prompts, environments, trainer_state, **_):
        assert [each[-1]["content"] for each in prompts] == [
            f" Reach {each.target}." for each in environments
        ]
        steps.append(
            (bool(trainer_state.epoch), [each.target for each in environments], set(map(id, environments)))
        )
        return [None] * len(prompts)

    changes = {"method.environment": kit.Counter, "method.rewards": [noting]}
    result = looptrain.train(without_rows(caller(), tmp_path / "run", changes))
    first, second = (targets for is_training, targets, _ in steps if is_training)
    assert (
        first != second
        and first == [target for target in first[::3] for _ in range(3)]
        and len(set(first)) > 2
    )
    before, after = (targets for is_training, targets, _ in steps if not is_training)
    assert before == after and len(set(before)) > 3
    assert len(set.union(*(objects for *_, objects in steps))) == 12
    assert result.summary["comparison"]["rows"] == 5 and "appear in" not in json.dumps(result.summary)


def test_rows_that_share_a_prompt_are_told_apart_by_their_columns(caller, tmp_path):
    rows = [{"prompt": "Go.", "number": at // 2, "context": "SECRET"} for at in range(24)]
    config = agent_run(
        caller(), tmp_path / "run", ALONE, {"data.path": str(write_jsonl(tmp_path / "same.jsonl", rows))}
    )
    result = looptrain.train(config)
    assert (
        "Go. Reach" in (samples := (tmp_path / "run/samples.jsonl").read_text()) and "SECRET" not in samples
    )
    held_out = [
        row["row"] for row in looptrain.load(result.output_dir).evaluate(forgetting=False).row_results
    ]
    assert (
        result.summary["comparison"]["rows"] == 2 and len({rows[row - 1]["number"] for row in held_out}) == 1
    )


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"level": "easy"}, " Reach"),
        ({"prompt": ""}, " Reach"),
        ({"prompt": [{"role": "system", "content": "Be brief."}]}, " Reach"),
        ({"question": "Go.", "answer": "4"}, "Go. Reach"),
        ({"messages": [{"role": "user", "content": "Go."}]}, "Go. Reach"),
    ],
)
def test_the_model_sees_only_a_rows_prompt_which_may_be_missing(caller, tmp_path, row, prompt):
    rows = [row | {"number": at, "context": "SECRET"} for at in range(8)]
    changes = {"data.path": str(write_jsonl(tmp_path / "own.jsonl", rows)), "train.max_steps": 1}
    result = looptrain.train(agent_run(caller(), tmp_path / "run", ALONE, changes))
    [sample] = read_lines(tmp_path / "run/samples.jsonl")[-1]["samples"]
    assert f"user\n{prompt}" in sample["prompt"] and "SECRET" not in sample["prompt"]
    own = rows[int(sample["prompt"].partition("Reach ")[2][0])]
    asked, model = [], looptrain.load(result.output_dir)
    with patch.object(
        Episode,
        "add",
        autospec=True,
        side_effect=lambda self, answer, add=Episode.add: asked.append(self) or add(self, answer),
    ):
        assert model.predict([own], 300) == [sample["answer"]] and model.predict("") is not None
    assert AutoTokenizer.from_pretrained(caller()).decode(asked[0].requests[0].prompt) == sample["prompt"]


def test_episodes_with_one_prompt_each_keep_their_own_start_in_the_report(caller, tmp_path):
    class Hiding(kit.Counter):
        def reset(self, **_):
            super().reset()

        def get_reward(self):
            return self.target + self.total / 1000

    looptrain.train(
        without_rows(caller(), tmp_path / "run", {"method.environment": Hiding, "eval.samples": 3})
    )
    first, last = lines = read_lines(tmp_path / "run/samples.jsonl")
    rewards = [each["reward"] for each in first["samples"]]
    assert [each["before_reward"] for each in with_initial_answers(lines, last)] == rewards
    assert len(set(rewards)) == 3 == (tmp_path / "run/report.html").read_text().count("Before training")


def test_tasks_that_differ_within_a_group_are_pointed_out(caller, tmp_path, capsys):
    class Own(kit.Counter):
        def reset(self, **_):
            return super().reset(id(self))

    looptrain.train(
        without_rows(caller(), tmp_path / "run", {"method.environment": Own, "data.eval_size": 0})
    )
    err = capsys.readouterr().err
    assert err.count("got different tasks") == 1 and "looptrain chat" not in err


def test_an_environment_that_cannot_start_stops_the_run_with_a_checkpoint(caller, tmp_path, monkeypatch):
    monkeypatch.setenv("BROKEN_IF", str(broken := tmp_path / "broken"))
    breaking = {"train.callbacks": [lambda line: "train/loss" in line and broken.touch()]}
    with pytest.raises(
        InputError, match=r"row \d+: method.environment: .*reset raised ConnectionError: no sandbox \(at line"
    ):
        looptrain.train(agent_run(caller(), tmp_path / "run", breaking))
    assert (tmp_path / "run/checkpoints/step-1/state.json").exists()
    broken.unlink()
    assert looptrain.train(agent_run(caller(), tmp_path / "run")).summary["step"] == 2


def test_a_resume_names_a_changed_docstring(caller, tmp_path):
    shutil.copy(KIT, file := tmp_path / "mine.py")
    config = agent_run(
        caller(), tmp_path / "run", {"method.tools": [f"{file}:double"], "train.time_limit": "0.001s"}
    )
    assert looptrain.train(config).status == "stopped"
    file.write_text(file.read_text().replace("Double it.", "Twice it."))
    with pytest.raises(InputError, match="the names, docstrings or parameters of the tools have changed"):
        looptrain.train(config)


def test_equal_groups_are_replaced_up_to_the_bound(method_run, tmp_path):
    drawn = []

    def only_even_rows_differ(number, **_):
        drawn.append(number[::3])
        return [at % 3 * (each % 2 == 0) for at, each in enumerate(number)]

    changes = {"method.rewards": [only_even_rows_differ], "data.eval_size": 0, "train.max_steps": 1}
    looptrain.train(method_run("grpo", tmp_path / "run", changes, {"method.redraws": 2}))
    odd = [sum(each % 2 for each in rows) for rows in drawn]
    assert list(map(len, drawn)) == [6, odd[0], odd[1]] and odd[0] > odd[2]
    assert curve(tmp_path / "run", "train/redrawn_groups") == [odd[0] + odd[1]]
    assert curve(tmp_path / "run", "train/equal_groups") == [odd[0] / 6]
    # In each group that differs, the middle answer has no advantage. Few answers stop before their 5 tokens.
    assert curve(tmp_path / "run", "train/targets")[0] == pytest.approx(2 * 5 * (6 - odd[2]), abs=4)


def test_rejection_sampling_trains_each_groups_best_episodes(caller, tmp_path):
    config = agent_run(caller(), tmp_path / "run", {"method.weighting": "rejection", "data.eval_size": 0})
    looptrain.train(config)
    tokenizer, episodes = AutoTokenizer.from_pretrained(caller()), journal(config, 1)
    best = [max(episodes[at : at + 3], key=lambda each: each[3])[2] for at in (0, 3, 6)]
    answers = [
        text.partition("<|im_end|>")
        for ids in best
        for text in tokenizer.decode(ids).split("<|im_start|>assistant\n")
    ]
    assert len(answers) > 3 and curve(tmp_path / "run", "train/targets")[0] < sum(map(len, best)) / 2
    assert curve(tmp_path / "run")[0] > 0


def test_a_model_that_never_calls_is_sent_to_a_supervised_stage(tiny_model, tmp_path):
    changes = {
        "method.environment": f"{ROOT}/examples/guessing_game.py:GuessingGame",
        "method.max_new_tokens": 3,
    }
    with pytest.raises(InputError, match="no tool call worked.*supervised run"):
        looptrain.train(without_rows(tiny_model(), tmp_path / "run", changes))


def test_the_example_game_runs_unchanged_under_trl_and_here(caller, tmp_path, monkeypatch):
    from trl import GRPOConfig, GRPOTrainer
    from trl.chat_template_utils import qwen3_template

    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from guessing_game import GuessingGame

    seen = []

    def noting(completions, environments, **_):
        for messages, game in zip(completions, environments, strict=True):
            told = [
                each["content"] for each in messages if each["role"] == "tool" and each["name"] == "guess"
            ]
            seen.append((len(game.guesses), told, [each for each in messages if each["role"] == "tool"]))
        return [len(game.guesses) for game in environments]

    def check():
        assert any(guesses for guesses, *_ in seen)
        assert all(
            guesses == len(told) and set(told) <= {"Right.", "It is higher.", "It is lower."}
            for guesses, told, _ in seen
        )
        failures = [each for *_, results in seen for each in results if each["name"] != "guess"]
        assert failures and all(
            each.keys() == {"role", "name", "content"} and each["content"].startswith("{'error': ")
            for each in failures
        )
        seen.clear()

    changes = {"method.environment": GuessingGame, "method.rewards": [noting], "method.max_new_tokens": 1200}
    ours = looptrain.train(
        without_rows(caller(), tmp_path / "run", changes | {"train.max_steps": 1, "method.group_size": 6})
    )
    check()
    tokenizer = AutoTokenizer.from_pretrained(ours.final)
    tokenizer.response_template = qwen3_template
    settings = {
        "max_steps": 1,
        "per_device_train_batch_size": 24,
        "num_generations": 3,
        "max_completion_length": 1200,
    }
    settings |= {
        "max_tool_calling_iterations": 2,
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "logging_steps": 1,
    }
    arguments = GRPOConfig(str(tmp_path / "trl"), **settings)
    theirs = GRPOTrainer(
        str(caller()), noting, arguments, processing_class=tokenizer, environment_factory=GuessingGame
    )
    theirs.train()
    check()
    assert "rewards/GuessingGame/mean" in theirs.state.log_history[0] and curve(
        ours.output_dir, "train/rewards/GuessingGame"
    )
