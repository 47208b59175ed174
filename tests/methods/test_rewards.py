"""A reward is right, or the run stops: references, TRL's conventions, stop tokens and limits."""

import asyncio
import json
import multiprocessing
import random
import signal
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

import looptrain
from looptrain.batching.plan import Step
from looptrain.cli import main
from looptrain.commands.init_settings import settings_for_rewards
from looptrain.data import prepare
from looptrain.methods.rewards import Rewards, row_of
from tests import faults
from tests.methods.test_rows import CALL, bot, user
from tests.runs import curve, write_config
from tests.tiny import make_model, make_tokenizer, write_jsonl

SYSTEM = {"role": "system", "content": "Be brief."}
ASKED = [{"prompt": f"Count to {n}.", "answer": str(n)} for n in range(8)]


def scripted(folder, chain, stops=(2,), special=()):
    """A model that says these tokens, which must differ, and then begins again."""
    tokenizer, model = make_tokenizer(), make_model(eos_token_id=list(stops), tie_word_embeddings=False)
    tokenizer.add_tokens(list(special), special_tokens=True)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        model.model.embed_tokens.weight[:, 0] = 1
        for at, token in enumerate(tokenizer.convert_tokens_to_ids(chain)):
            model.lm_head.weight[token, at] = 4
            model.model.embed_tokens.weight[token] = torch.eye(64)[(at + 1) % len(chain)]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def varied(completions, **_):
    return list(range(len(completions)))


@pytest.fixture
def grpo(tiny_run, tmp_path):
    def config(rewards, rows=ASKED, *changes):
        data = {"data.path": str(write_jsonl(tmp_path / "rows.jsonl", rows)), "data.eval_size": 0}
        method = {"name": "grpo", "rewards": rewards, "group_size": 2, "max_new_tokens": 6}
        method = {f"method.{key}": value for key, value in method.items()}
        return tiny_run(data, method, {"train.max_steps": 1, "train.global_batch_size": 2}, *changes)

    return config


def data_of(config):
    return prepare.prepare_data(config, config.model.name, 512)


def prompt_of(data):
    [example] = data.train.examples(0)
    return data.tokenizer.decode(example.input_ids[: example.first_target])


def judge(config):
    """A function from the texts of answers to the first row to their rewards."""
    data = data_of(config)
    rewards, [example] = (
        Rewards(config.method.rewards, config.method.reward_weights, data),
        data.train.examples(0),
    )

    def sample(text):
        ids = np.r_[example.input_ids[: example.first_target], data.tokenizer.encode(text), 2]
        is_target = np.arange(len(ids)) >= example.first_target
        return replace(example, input_ids=ids, is_target=is_target, extras={"stopped": True})

    return lambda *texts, step=1: rewards(list(map(sample, texts)), Step([], 1, step))


# References


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Why?", "solution": "Twice 4 is 8, in 2 steps.", "final_answer": "8"},
        {"question": "Why?", "solution": ["Twice 4 is 8, in 2 steps."], "final_answer": ["8"]},
        {"problem": "Why?", "solution": "Double the 4.", "answer": 8},
        {"problem": "Why?", "solution": "Double the 4.", "result": 8},
        {"problem": "Why?", "solution": "8", "answer": "Double the 4."},
        {"prompt": [user("Why?")], "reward_model": {"style": "rule", "ground_truth": "8"}},
        {"messages": [user("Why?")], "Answer": "8"},
        {"problem": "Why?", "answer": "8", "messages": [user("Why?"), bot("Double the 4.")]},
    ],
)
def test_the_short_answer_is_the_reference(grpo, row):
    data = data_of(grpo(["final_number"], [row]))
    assert row_of(data.train.examples(0)[0])["answer"] == "8"
    assert prompt_of(data) == "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("ground_truth", {}),
        ("key", {"completion": "key"}),
        ("key", {"completion": "key", "messages": "messages"}),
    ],
)
def test_a_reference_beside_a_chat_keeps_the_system_message(grpo, name, columns):
    row = {"prompt": "Why?", "messages": [SYSTEM, user("Why?")], name: "8"}
    data = data_of(grpo(["final_number"], [row], {"data.columns": columns}))
    assert "Be brief." in prompt_of(data) and row_of(data.train.examples(0)[0])["answer"] == "8"


@pytest.mark.parametrize("reference", ["unknown", r"\frac{1}{", ""])
def test_one_reference_that_cannot_be_judged_stops_the_run(grpo, reference):
    rows = [{"prompt": f"Count to {n}.", "answer": str(n)} for n in range(450)]
    rows[301]["answer"] = reference
    with pytest.raises(looptrain.InputError, match=r'rows.jsonl, row 302 has .* data.bad_rows = "skip"'):
        looptrain.train(grpo(["final_number", varied], rows))
    assert (
        looptrain.train(grpo(["final_number", varied], rows, {"data.bad_rows": "skip"})).status == "finished"
    )


def test_inspect_shows_what_is_read_and_its_dump_keeps_the_references(grpo, tmp_path, capsys):
    rows = [{"prompt": "Area?", "answer": r"It is \boxed{14} m^2."}]
    file, dump = write_config(grpo(["final_number"], rows), tmp_path / "x.toml"), tmp_path / "dump.jsonl"
    assert main(["inspect", "--config", str(file), "--dump", str(dump)]) == 0
    assert r"It is \boxed{14} m^2. -> final_number reads 14" in " ".join(capsys.readouterr().out.split())
    line = json.loads(dump.read_text())
    assert (line["reference"], line["final_number"]) == (rows[0]["answer"], "14")
    assert judge(grpo(["final_number"], [line]))("14", "2").totals == [1, 0]


@pytest.mark.parametrize("position", [1, 120])
def test_a_final_answer_of_several_parts_is_one_reference(grpo, position):
    rows = [
        {"question": f"Roots of {n}?", "solution": "Try 3 or 4.", "final_answer": ["7"]} for n in range(130)
    ]
    rows[position]["final_answer"] = ["$1$", "$2$"]
    data = data_of(grpo(["final_number"], rows, {"data.eval_size": 0}))
    assert [row_of(data.train.examples(at)[0])["answer"] for at in (0, position)] == ["7", "$1$, $2$"]


def test_a_prefill_is_continued(grpo):
    row = {"prompt": [user("Why?"), bot('{"a":')], "answer": "8"}
    config = grpo(["valid_json"], [row])
    assert prompt_of(data_of(config)).endswith('Why?<|im_end|>\n<|im_start|>assistant\n{"a":')
    assert judge(config)("8}", "{}").totals == [1, 0]
    row = {"prompt": [user("Why?"), bot("<think>\nFirst of all, I should")], "answer": "8"}
    assert judge(grpo(["final_number"], [row]))(" say 8", " add.</think>8").totals == [0, 1]


def test_a_released_run_keeps_its_reference_and_its_closed_turn(grpo):
    row = {"prompt": [user("Why?"), bot("Well,")], "solution": "Twice 4.", "final_answer": "8"}
    config = grpo(["final_number"], [row])
    data = prepare.prepare_data(config, config.model.name, 512, stored_format=1)
    assert prompt_of(data).endswith("Well,<|im_end|>\n<|im_start|>assistant\n")
    assert row_of(data.train.examples(0)[0]) == {
        "columns": row,
        "prompt": row["prompt"],
        "answer": "Twice 4.",
    }


def test_tools_that_no_reward_looks_at_are_refused(grpo):
    rows = [{"messages": [user("Add."), bot("", tool_calls=[CALL])], "tools": [{"name": "add"}]}]

    def check(*arguments):
        config = grpo(arguments[0], rows, *arguments[1:])
        Rewards(
            config.method.rewards, config.method.reward_weights, data := data_of(config)
        ).refuse_unusable()
        return bool(data.prompting.tools)

    with pytest.raises(looptrain.InputError, match="rows.jsonl: its rows have tools, and none would run"):
        check([varied])
    assert check(["tool_call"]) and check([varied, "tool_call"], {"method.reward_weights": [1, 0]})
    assert not check([varied], {"data.columns": {"tools": ""}})


@pytest.mark.parametrize(
    ("answers", "reward", "limit"),
    [
        (["1", "2"], "final_number", 512),
        ([r"\frac{1}{3}", "4 cm"], "final_number", 512),
        (["yes", "no"], "accuracy", 32),
    ],
)
def test_init_leaves_room_to_reason_unless_the_answers_are_classes(grpo, answers, reward, limit):
    rows = [{"prompt": f"Which is {n}?", "answer": answers[n % 2]} for n in range(20)]
    chosen = settings_for_rewards(data_of(grpo(["stops"], rows)), None)
    assert (chosen["method.rewards"], chosen["method.max_new_tokens"]) == ([reward], limit)


# Runs that teach nothing


def test_a_run_of_cut_answers_stops_and_the_same_folder_takes_the_remedy(grpo, tmp_path):
    changes = {"model.name": scripted(tmp_path / "slow", [*"abcdefg3", "<|im_end|>"]), "train.max_steps": 3}

    def once_it_stops(completion_ids):
        return [at * (ids[-1] == 2) for at, ids in enumerate(completion_ids)]

    with pytest.raises(
        looptrain.InputError, match="up to step 3.*100% .* cut at 6 tokens. Raise method.max_new"
    ):
        looptrain.train(grpo(["final_number", once_it_stops], ASKED, changes))
    result = looptrain.train(
        grpo(["final_number", once_it_stops], ASKED, changes, {"method.max_new_tokens": 9})
    )
    assert result.status == "finished" and curve(result.output_dir, "train/answers_cut") == [0, 0, 0]


def test_twenty_idle_steps_stop_a_run_across_a_resume(grpo, tmp_path):
    def run(reward, name):
        changes = {
            "method.max_new_tokens": 1,
            "train.max_steps": 22,
            "train.output_dir": str(tmp_path / name),
        }
        return looptrain.train(grpo([reward], ASKED, changes))

    def stops_at_step_5(completions, trainer_state):
        if trainer_state.global_step == 4:
            signal.raise_signal(signal.SIGTERM)
        return [0] * len(completions)

    def teaches_once(completions, trainer_state):
        return [at if trainer_state.global_step == 1 else 0 for at in range(len(completions))]

    assert run(stops_at_step_5, "idle").status == "stopped"
    with pytest.raises(looptrain.InputError, match="Nothing was learnt up to step 20,"):
        run(lambda completions: [0] * len(completions), "idle")
    assert not list((tmp_path / "idle/checkpoints").iterdir()), "they would refuse the remedy's new settings"
    assert run(teaches_once, "idle").status == "finished"


# Rewards that were written for TRL


def test_none_is_left_out_of_its_group(grpo):
    trained = []
    config = grpo([lambda completions: [None, -1, -3] * 2], ASKED, {"method.group_size": 3})
    with faults.hooked(on_loss=lambda _, batch, __: trained.extend(batch.examples)):
        [line] = looptrain.train(config).metrics
    weights = {round(each.extras["advantage"], 3) for each in trained if "advantage" in each.extras}
    assert weights == {0.707, -0.707} and line["train/reward"] == -2


def test_only_the_stop_token_is_removed_and_each_declared_one_stops(grpo, tmp_path):
    chain, seen = ["<think>", "a", "</think>", "<|endoftext|>", "b"], []
    model = scripted(tmp_path / "model", chain, stops=(2, 0), special=chain[:3:2])

    def spy(completions):
        seen.extend(completions)
        return varied(completions)

    [line] = looptrain.train(grpo([spy], ASKED, {"model.name": model})).metrics
    assert set(seen) == {"<think>a</think>"} and line["train/answers_cut"] == 0


def test_a_teacher_with_another_end_token_teaches_the_students(tiny_run, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"Q{n}", "completion": "7"} for n in range(4)])
    changes = {
        "model.name": scripted(tmp_path / "student", ["7", "<|im_end|>"]),
        "method.teacher": scripted(tmp_path / "teacher", ["7", "<|endoftext|>"], stops=[0]),
        "method.name": "distill",
        "data.path": str(rows),
        "data.eval_size": 0,
    }
    assert looptrain.train(tiny_run(changes)).metrics[0]["train/loss"] < 1e-4


def test_async_rewards_share_one_loop_inside_a_running_one(grpo):
    gate = asyncio.Lock()

    async def length(text):
        async with gate:
            await asyncio.sleep(0)
            return len(text)

    async def gated(completions, **_):
        return await asyncio.gather(*map(length, completions))

    async def notebook():
        return [judge(grpo([gated]))("a", "bc").totals for _ in range(2)]

    assert asyncio.run(notebook()) == [[1, 2]] * 2


def test_each_function_gets_its_own_arguments_and_seeded_generators(grpo):
    def spoils(completions, answer):
        completions[0][0]["content"], answer[0] = "", ""
        return (0 for _ in completions)

    def reads(completions, answer):
        return [len(completions[0][0]["content"] + answer[0])]

    def draws(completions):
        return [random.random() + np.random.rand() + torch.rand(()).item()]

    rewarded, before = (
        judge(grpo([spoils, reads, draws], [{"prompt": [user("?")], "answer": "8"}])),
        random.getstate(),
    )
    first, later, again = (rewarded("abc", step=step).parts for step in (1, 2, 1))
    assert first["reads"] == [4] and first == again != later and random.getstate() == before


@pytest.mark.parametrize("origin", ["graders.length", "graders/length/__init__.py"])
def test_a_package_with_relative_imports(grpo, tmp_path, monkeypatch, origin):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "graders/length").mkdir(parents=True)
    (tmp_path / "graders/__init__.py").touch()
    (tmp_path / "graders/length/inner.py").write_text("from ..unit import UNIT")
    (tmp_path / "graders/length/__init__.py").write_text(
        "from .inner import UNIT\ndef size(completions): return [UNIT * len(each) for each in completions]"
    )
    for unit in 2, 3:
        (tmp_path / "graders/unit.py").write_text(f"UNIT = {unit}")
        assert judge(grpo([f"{tmp_path}/{origin}:size"]))("abcd").totals == [4 * unit]


def test_trls_own_rewards(grpo):
    rows = [{"prompt": [user("Half?")], "solution": r"\frac{1}{2}"}]
    rewarded = judge(grpo(["trl.rewards:accuracy_reward", "trl.rewards:think_format_reward"], rows))
    assert rewarded(r"<think>a</think>\boxed{0.5}", r"\boxed{0.5}", r"\boxed{2}").totals == [2, 1, 0]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_two_rewards_of_one_file_share_it_and_may_use_processes(grpo, tmp_path, start):
    (tmp_path / "pooling.py").write_text(
        "import multiprocessing\nSEEN = []\n"
        "def size(text): return len(text)\n"
        "def pooled(completions):\n"
        f"    with multiprocessing.get_context({start!r}).Pool(1) as pool:\n"
        "        SEEN.extend(pool.map_async(size, completions).get(100))\n"
        "    return SEEN\n"
        "def again(completions): return SEEN"
    )
    assert judge(grpo([f"{tmp_path}/pooling.py:{name}" for name in ("pooled", "again")]))("abc").totals == [6]


def test_a_rewards_child_ends_on_terminate(grpo):

    codes = []

    def forks(completions):
        for wait in 0, 0.2:
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[5])
            child.start()
            child.join(wait)
            child.terminate()
            child.join()
            codes.append(child.exitcode)
        return varied(completions)

    assert looptrain.train(grpo([forks])).status == "finished" and codes == [-signal.SIGTERM] * 2


# Defaults and limits


def test_simpo_and_sampling_have_the_usual_defaults(tiny_run):
    simpo = tiny_run({"method.name": "simpo"}).method
    assert (simpo.beta, simpo.gamma) == (2, 1)
    assert tiny_run({"method.name": "grpo", "method.rewards": ["stops"]}).method.max_new_tokens == 512


def test_numbers_beyond_the_limits_are_refused(grpo):
    with pytest.raises(looptrain.InputError, match="method.group_size.*1024"):
        grpo(["stops"], ASKED, {"method.group_size": 10**9})
    with pytest.raises(looptrain.InputError, match="weight.*1000000000000"):
        looptrain.build_config(
            {"model": {"name": "m"}, "data": {"sources": [{"path": "a", "weight": 1e306}]}}
        )
    with pytest.raises(looptrain.InputError, match="method.reward_weights: write numbers from"):
        judge(grpo(["stops"], ASKED, {"method.reward_weights": [1e300]}))
    for value in 1e200, 10**400:
        with pytest.raises(looptrain.InputError, match=r"row 1, custom returned 1.* to 1e\+12"):
            judge(grpo([lambda completions, value=value: [value]]))("a")


@pytest.mark.parametrize(
    "made", [None, {"prompt": "a"}, {"prompt": "a" * 10**6}], ids=["none", "short", "long"]
)
def test_a_transform_that_never_ends_is_refused(grpo, made):
    def endless(row):
        while True:
            yield made

    with pytest.raises(looptrain.InputError, match="line 1: data.transform endless makes over 100,000 rows"):
        data_of(grpo(["stops"], ASKED, {"data.transform": endless, "data.bad_rows": "skip"}))
