"""The methods as a user meets them: rewards, teachers, verdicts, stages and `init`."""

import math
import shutil

import pytest
from transformers import AutoModelForCausalLM, GenerationConfig

import looptrain
from looptrain.cli import main
from tests import faults
from tests.methods.cases import rows_for, sampled
from tests.reference import mean_loss
from tests.runs import LORA, curve, estimated_weights, history, planned
from tests.tiny import make_tokenizer, save_model, sums, write_jsonl


@pytest.mark.parametrize(
    ("case", "figure", "words"),
    [
        ("dpo", "ranked_rightly", "preference accuracy went from 50.0% to"),
        ("kto", "ranked_rightly", "preference accuracy went from 50.0% to"),
        ("distill", "agreement", "The divergence from the teacher went from"),
        ("grpo", "reward", "The reward went from"),
    ],
)
def test_the_verdict_is_in_the_methods_terms_and_eval_agrees(method_run, tmp_path, case, figure, words):
    result = looptrain.train(
        method_run(case, tmp_path / "run", {"eval.samples": 1, "eval.max_new_tokens": 2}, adapter=True)
    )
    comparison, again = (
        result.summary["comparison"],
        looptrain.load(tmp_path / "run").evaluate(forgetting=False),
    )
    assert words in comparison["headline"] and words in result.report.read_text()
    for name in comparison["difference"].keys() & {"loss", figure}:
        assert again["difference"][name]["value"] == pytest.approx(
            comparison["difference"][name]["value"], abs=1e-5
        )
    assert ("<small>reward " in result.report.read_text()) == (case == "grpo")


def test_kto_gains_nothing_by_calling_every_answer_bad(tiny_run, tmp_path):
    rows = [row | {"label": at % 5 == 0} for at, row in enumerate(sums(60))]
    changes = {
        "data.path": str(write_jsonl(tmp_path / "a.jsonl", rows)),
        "data.eval_size": 30,
        "method.name": "kto",
    }
    result = looptrain.train(
        tiny_run(changes, {"train.global_batch_size": 30, "train.epochs": 4, "train.learning_rate": 5e-3})
    )
    last = result.summary["last_eval"]
    assert last["eval/rewards/chosen"] < 0 and last["eval/loss"] < 0.4
    assert (
        last["eval/ranked_rightly"] == pytest.approx(0.5, abs=0.1) and result.summary["verdict"] != "better"
    )


def test_an_earlier_stage_that_has_changed_is_refused(tiny_run, method_run, tmp_path):
    looptrain.train(tiny_run(LORA, {"train.max_steps": 1}, name="sft"))
    config = method_run("dpo", tmp_path / "dpo", LORA, {"model.name": str(tmp_path / "sft")})
    with faults.signalled(2):
        looptrain.train(config)
    shutil.rmtree(tmp_path / "sft")
    looptrain.train(tiny_run(LORA, {"train.max_steps": 2}, name="sft"))
    with pytest.raises(
        looptrain.InputError, match="the weights under lora.adapter or train.init_from have changed"
    ):
        looptrain.train(config)
    with pytest.raises(looptrain.InputError, match="is gone or has changed"):
        looptrain.load(tmp_path / "dpo/checkpoints/step-1").evaluate()


def test_held_out_reward_picks_the_best_checkpoint(method_run, tmp_path):
    result = looptrain.train(method_run("grpo", tmp_path / "run", {"train.max_steps": 4, "eval.every": 1}))
    rewards = curve(tmp_path / "run", "eval/reward")
    assert len(set(rewards)) > 1 and result.summary["best_eval"]["step"] == rewards.index(max(rewards))


def test_a_step_of_equal_rewards_does_no_work(method_run, tmp_path):
    def equal_at_first(completions, trainer_state):
        return [1 + at * trainer_state.global_step for at in range(len(completions))]

    looptrain.train(method_run("grpo", tmp_path / "run", {"method.rewards": [equal_at_first]}))
    line = history(tmp_path / "run")[1]
    keys = "loss", "grad_norm", "computed_tokens", "equal_groups", "reward"
    assert [line[f"train/{key}"] for key in keys] == [0, 0, 0, 1, 1]


def test_sampling_ignores_the_bases_settings_and_its_ids_are_trained(method_run, tmp_path):
    base, trained = save_model(tmp_path / "base"), []
    GenerationConfig(do_sample=True, top_k=1, temperature=0.01).save_pretrained(base)
    config = method_run("grpo", tmp_path / "run", {"model.name": str(base)})
    with faults.hooked(on_loss=lambda _, batch, __: trained.extend(batch.examples)):
        looptrain.train(config)
    drawn = {tuple(each.input_ids.tolist()) for samples, _ in sampled(config) for each in samples}
    ours, tokenizer = {tuple(each.input_ids.tolist()) for each in trained}, make_tokenizer()
    assert len(drawn) == 2 * 6 * 3 and ours < drawn
    assert any(tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False) != list(ids) for ids in ours)


def test_rewards_get_what_trl_gives_and_are_weighted(tiny_run, tmp_path):
    given = {}

    async def spy(prompts, completions, level, log_metric, **more):
        given.update(more, prompt=prompts[0], completion=completions[0], level=level)
        log_metric("seen", len(prompts))
        return [None, 2.0]

    row = {"prompt": [{"role": "user", "content": "Why?"}], "answer": "7", "level": 3}
    changes = {
        "data.path": str(write_jsonl(tmp_path / "a.jsonl", [row])),
        "data.eval_size": 0,
        "method.name": "grpo",
    }
    method = {
        "rewards": ["exact_match", spy],
        "reward_weights": [1, 0.25],
        "group_size": 2,
        "max_new_tokens": 2,
    }
    [line] = looptrain.train(
        tiny_run(changes, {f"method.{key}": value for key, value in method.items()})
    ).metrics
    assert (given["prompt"], given["level"], given["answer"]) == (row["prompt"], [3, 3], ["7", "7"])
    assert given["completion"][0]["role"] == "assistant" and len(given["completion_ids"][0]) == 2
    names = "reward", "rewards/exact_match", "rewards/spy", "rewards/seen", "answers_cut", "answer_tokens"
    assert [line[f"train/{name}"] for name in names] == [0.25, 0, 2, 2, 1, 2]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("[1 / (n != last) for n in number]", "row {row}, .*:mine raised ZeroDivisionError"),
        ("[float('nan') if n == last else 1 for n in number]", "row {row}, .*:mine returned nan"),
        ("[1.0]", "mine returned 1 values"),
    ],
)
def test_a_reward_that_fails_is_named_and_no_step_is_lost(method_run, tmp_path, capsys, values, message):
    config = method_run("grpo", tmp_path / "run", {"method.rewards": [f"{tmp_path}/reward.py:mine"]})
    row = planned(config)[0][1][-1].row
    opening = f"def mine(number, trainer_state, last={row - 1}, **_):\n    return "
    fine = "[at % 2 for at in range(len(number))]"
    (tmp_path / "reward.py").write_text(f"{opening}{values} if trainer_state.global_step else {fine}")
    with pytest.raises(looptrain.InputError, match=message.format(row=row)):
        looptrain.train(config)
    (tmp_path / "reward.py").write_text(opening + fine)
    result = looptrain.train(config)
    assert result.status == "finished" and result.summary["verdict"] is None  # step 0 had the old reward
    output = capsys.readouterr().err
    assert "at step 1 of 2" in output and "have changed: mine" in output


def test_a_built_in_reward_without_answers_is_refused(method_run, tmp_path):
    with pytest.raises(looptrain.InputError, match="final_number needs an answer"):
        looptrain.train(method_run("grpo", tmp_path / "run", {"method.rewards": ["final_number"]}))


def test_the_teacher_is_checked_and_counted(method_run, tiny_model, tmp_path, capsys):
    other, tokenizer = save_model(tmp_path / "other"), make_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(other)
    with pytest.raises(looptrain.InputError, match="has another tokenizer .* such as '<new>'"):
        looptrain.train(method_run("distill", tmp_path / "run", {"model.name": str(other)}))

    def needed(teacher):
        config = method_run("distill", tmp_path / "run", {"method.teacher": str(teacher)})
        return estimated_weights(config)

    sizes = [
        AutoModelForCausalLM.from_pretrained(each).num_parameters()
        for each in (tiny_model(hidden_size=128), other)
    ]
    assert needed(tiny_model(hidden_size=128)) - needed(other) == pytest.approx(
        4 * (sizes[0] - sizes[1]), abs=2
    )


@pytest.mark.parametrize("lora", [LORA, {}], ids=["lora", "full"])
def test_a_finished_run_is_the_start_of_the_next_and_the_last_exports_whole(
    tiny_run, method_run, tmp_path, lora
):
    first = looptrain.train(tiny_run(lora, name="sft"))
    config = method_run(
        "dpo", tmp_path / "dpo", lora, {"model.name": str(tmp_path / "sft"), "train.learning_rate": 1e-6}
    )
    with faults.signalled(2):
        looptrain.train(config)
    looptrain.train(config)
    assert curve(tmp_path / "dpo")[0] == pytest.approx(math.log(2), abs=1e-6)
    merged = AutoModelForCausalLM.from_pretrained(looptrain.load(tmp_path / "dpo").export())
    assert mean_loss(merged, planned(tiny_run())[1]) == pytest.approx(
        first.summary["last_eval"]["eval/loss"], rel=1e-3
    )
    assert looptrain.load(tmp_path / "dpo").evaluate(against=tmp_path / "sft")["figure"] == "ranked_rightly"


@pytest.mark.parametrize("method", ["dpo", "kto", "distill", "grpo"])
def test_init_writes_a_config_that_trains_from_an_earlier_run(
    tiny_run, tiny_model, tmp_path, monkeypatch, method
):
    monkeypatch.chdir(tmp_path)
    looptrain.train(tiny_run(LORA, {"train.max_steps": 1}, name="sft"))
    rows = (
        [row | {"completion": f"It is {at}"} for at, row in enumerate(sums(17))]
        if method == "grpo"
        else rows_for(method)
    )
    write_jsonl(tmp_path / "rows.jsonl", rows)
    flags = [
        "--model",
        "sft",
        "--method",
        method,
        *["--teacher", str(tiny_model("qwen3"))] * (method == "distill"),
    ]
    assert main(["init", "rows.jsonl", *flags]) == 0
    config = looptrain.load_config("rows.toml")
    assert (config.model.name, getattr(config.method, "rewards", None)) == (
        "sft",
        ["final_number"] if method == "grpo" else None,
    )
    quick = ["--train.max_steps=1", "--log.trackers=[]", "--eval.samples=0", "--eval.forgetting=false"]
    if method == "grpo":  # a random model is never right, and needs a reward that it can learn from
        assert config.method.max_new_tokens == 512
        (tmp_path / "odd.py").write_text(
            "def odd(completion_ids): return [ids[0] % 2 for ids in completion_ids]"
        )
        quick += ['--method.rewards=["final_number", "odd.py:odd"]', "--method.max_new_tokens=4"]
    assert main(["--config", "rows.toml", *quick]) == 0
    assert main(["init", "rows.jsonl", "--model", "sft", "--method", "orpo", "--out", "x.toml"]) == 2 * (
        method != "dpo"
    )
