"""A user's own loss, callbacks and weights, against a naive loop that uses none of the package's methods."""

import copy
import re
import runpy
import shutil
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

import looptrain
from looptrain.cli import main
from looptrain.methods.build import TokenLoss
from tests import faults
from tests.methods import naive
from tests.methods.cases import EXACT, rows_for, sampled
from tests.reference import log_probs
from tests.runs import LORA, ROOT, curve, history, launch_jobs, planned, same_weights, write_config
from tests.tiny import sums, write_jsonl

FOCAL = {"method.name": f"{ROOT}/examples/focal_loss.py:focal", "method.gamma": 1.5}
HINGE = {"method.name": f"{ROOT}/examples/hinge_preference.py:Hinge", "method.margin": 0.02}
THREE = {"train.gradient_accumulation_steps": 3}
METHOD, PAIRS = (f"import looptrain\nclass mine(looptrain.{each}):\n" for each in ("Method", "PairMethod"))
LOSS, PAIR_LOSS = "  def loss(self, policy, batch): return", "  def pair_loss(self, a, b): return"
WEIGHTS = [0.25, 1, 3]


def weight_of_row(example):
    return WEIGHTS[(example.row - 1) % 3]


def focal_loss(model, _, examples):
    each = [log_probs(model, example) for example in examples]
    total = sum(
        weight_of_row(example) * -((1 - own.exp()) ** 1.5 * own).sum()
        for example, own in zip(examples, each, strict=True)
    )
    return total / sum(weight_of_row(example) * example.targets for example in examples)


def hinge_loss(model, start, examples):
    ratios = torch.stack([log_probs(model, e).sum() - log_probs(start, e).sum().detach() for e in examples])
    weights = torch.tensor([weight_of_row(each) for each in examples[0::2]])
    return (weights * (0.02 - 0.1 * (ratios[0::2] - ratios[1::2])).relu()).sum() / weights.sum()


def mean_of_rows(model, _, examples):
    total = sum(weight_of_row(each) * -log_probs(model, each).mean() for each in examples)
    return total / sum(map(weight_of_row, examples))


@pytest.fixture
def weighted(tiny_run, tmp_path):
    """A config for rows that weigh 0.25, 1 and 3 in turn."""

    def config(rows, *changes, name="run"):
        rows = [row | {"w": WEIGHTS[at % 3]} for at, row in enumerate(rows)]
        data = {"data.path": str(write_jsonl(tmp_path / f"{name}.jsonl", rows)), "data.columns.weight": "w"}
        return tiny_run(EXACT, data, *changes, name=name)

    return config


def assert_follows(loss, config, rows_as):
    """`rows_as` is a built-in method that reads the same rows."""
    model = AutoModelForCausalLM.from_pretrained(config.model.name)
    start, tables = (
        copy.deepcopy(model),
        config.model_dump(exclude_unset=True) | {"method": {"name": rows_as}},
    )
    steps = planned(looptrain.build_config(tables))[0]
    naive.assert_same_training(config.train.output_dir, model, (loss(model, start, step) for step in steps))


def test_the_examples_equal_a_naive_loop_on_one_and_two_ranks(weighted, tmp_path):
    cases = [(focal_loss, sums(17), FOCAL, "sft"), (hinge_loss, rows_for("dpo"), HINGE, "dpo")]
    layouts = {"alone": THREE, "ddp": {}, "fsdp": THREE | {"train.sharding": "fsdp"}}
    runs = [
        (loss, weighted(rows, method, layout, name=f"{kind}-{name}"), kind)
        for name, layout in layouts.items()
        for loss, rows, method, kind in cases
    ]
    for _, config, _ in runs[:2]:
        assert looptrain.train(config).summary["verdict"]
    outcome = launch_jobs(2, [config for _, config, _ in runs[2:]], tmp_path)
    assert outcome.returncode == 0, outcome.stderr[-6000:]
    for run in runs:
        assert_follows(*run)


def test_the_docs_subclass_is_given_as_an_object_and_equals_a_naive_loop(weighted, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    (tmp_path / "mine.py").write_text("\n".join(blocks))
    method = runpy.run_path(str(tmp_path / "mine.py"))["MeanOfRows"]()
    result = looptrain.train(config := weighted(sums(17), THREE, {"method.name": method}))
    assert_follows(mean_of_rows, config, "sft")
    assert "answer_log_prob" in result.summary["comparison"]["difference"]


@pytest.mark.parametrize("case", ["sft", "dpo", "orpo", "distill"])
def test_a_weight_of_two_equals_the_row_twice(tiny_run, tiny_model, tmp_path, case):
    rows = sums(4) if case == "sft" else rows_for(case)[:4]
    method = {"method.name": case} | (
        {"method.teacher": str(tiny_model("qwen3"))} if case == "distill" else {}
    )

    def trained(name, rows, *changes):
        data = {"data.path": str(write_jsonl(tmp_path / f"{name}.jsonl", rows)), "data.eval_size": 0}
        folder = looptrain.train(tiny_run(EXACT, method, data, *changes, name=name)).output_dir
        return curve(folder) + curve(folder, "train/grad_norm")

    with_weights = [row | {"w": 1 if at else 2} for at, row in enumerate(rows)]
    found = trained("weighted", with_weights, {"data.columns.weight": "w"})
    assert found == pytest.approx(trained("repeated", [rows[0], *rows]), rel=1e-4)


@pytest.mark.parametrize("case", ["kto", "grpo", "grpo with kl"])
def test_methods_that_look_across_a_steps_rows_weigh_them_as_a_naive_loop_does(method_run, tmp_path, case):
    config = method_run(case, tmp_path / "run", {"data.columns.weight": "w"})
    rows = rows_for(config.method.name, f"{tmp_path}/run.journal")
    write_jsonl(tmp_path / "run.jsonl", [row | {"w": WEIGHTS[at % 3]} for at, row in enumerate(rows)])
    looptrain.train(config)
    model, method = AutoModelForCausalLM.from_pretrained(config.model.name), config.method
    start, steps = copy.deepcopy(model), planned(config)[0]
    weights = [torch.tensor([float(weight_of_row(each)) for each in step]) for step in steps]
    if case == "kto":
        losses = (
            naive.kto_loss(model, start, step, weights=w) for step, w in zip(steps, weights, strict=True)
        )
    else:
        options = method.group_size, method.beta, method.temperature
        pairs = zip(sampled(config), weights, strict=True)
        losses = (naive.grpo_loss(model, start, *step, *options, weights=w) for step, w in pairs)
    naive.assert_same_training(config.train.output_dir, model, losses)


def test_weights_need_a_step_of_several_rows(weighted, tmp_path, capsys):
    config = weighted(sums(17), {"train.global_batch_size": 1})
    message = "have weights.*train.global_batch_size"
    assert main(["inspect", "--config", str(write_config(config, tmp_path / "run.toml")), "--json"]) == 0
    assert re.search(message, capsys.readouterr().out)
    with pytest.raises(looptrain.InputError, match=message):
        looptrain.train(config)


def test_a_python_function_resumes_and_the_memory_trial_runs_it(tiny_run, monkeypatch):
    focal, in_trials = runpy.run_path(str(ROOT / "examples/focal_loss.py"))["focal"], []
    trial_loss = TokenLoss.trial_loss
    monkeypatch.setattr(TokenLoss, "trial_loss", lambda *given: in_trials.append(1) or trial_loss(*given))

    def config(name):
        return tiny_run(LORA, {"method.name": partial(focal, gamma=1.0)}, name=name)

    whole = looptrain.train(config("whole"))
    with faults.signalled(2):
        assert looptrain.train(config("run")).status == "stopped"
    resumed = looptrain.train(config("run"))
    assert in_trials and resumed.summary["verdict"] == whole.summary["verdict"]
    assert history(resumed.output_dir) == history(whole.output_dir)
    assert same_weights(resumed.output_dir, whole.output_dir)


def test_only_eval_needs_the_methods_file_and_trust(tiny_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LOOPTRAIN_CACHE", str(tmp_path / "cache"))
    file = shutil.copy(ROOT / "examples/hinge_preference.py", tmp_path / "mine.py")
    data = {"data.path": str(write_jsonl(tmp_path / "pairs.jsonl", rows_for("dpo")))}
    result = looptrain.train(tiny_run(LORA, EXACT, data, {"method.name": f"{file}:Hinge"}))
    run = str(result.output_dir)
    again = looptrain.load(run).evaluate(forgetting=False)["difference"]["loss"]["value"]
    assert again == pytest.approx(result.summary["comparison"]["difference"]["loss"]["value"], abs=1e-5)

    file.write_text("raise SystemExit('it ran')")
    assert main(["eval", run]) == 2 and "--trust-code" in capsys.readouterr().err
    assert main(["report", run]) == main(["export", run, "--format", "merged"]) == 0
    shutil.rmtree(result.final)  # a checkpoint's prompts then come from the data, read as pairs
    assert main(["chat", f"{run}/checkpoints/step-2", "--prompt", "Hi", "--max-new-tokens", "1"]) == 0


@pytest.mark.parametrize(
    ("code", "keys", "message"),
    [
        ("def mine(p): return -p.mean()", {}, "one value for each target token"),
        ("def mine(p): return p.mean() - p", {}, "depends on the other tokens"),
        ("def mine(p): return -p.detach()", {}, "has no gradient"),
        ("def mine(p):\n  return q", {}, r"NameError.*line 2 of mine.py"),
        ("def mine(p, gamma): return -p", {}, "method.gamma is missing"),
        ("def mine(p, gamma=1): return -p", {"method.gama": 2}, "method.gama is not.*name, gamma"),
        ("def mine(p): return -p", {"train.router_loss_weight": 0.1}, "router_loss_weight does not go"),
        ("class mine: pass", {}, "subclass of looptrain.Method"),
        ("import looptrain\nclass mine(looptrain.Method): pass", {}, "must define loss"),
        ("import looptrain\nclass mine(looptrain.PairMethod): pass", {"method.beta": -1}, "method.beta = -1"),
        ("def mine(p, check=True): return -p", {}, "uses the name check"),
        ("def mine(logits, labels): return -logits", {}, "gets no labels"),
        (f"{METHOD}  class Settings: pass", {}, "must subclass looptrain.Method.Settings"),
        (f"{PAIRS}  Settings = looptrain.Method.Settings", {}, "must subclass looptrain.PairMethod.Settings"),
        (f"{METHOD}  def prepare(self, step, policy): pass", {}, "must return the step"),
        (f"{METHOD}{LOSS} policy.log_probs(batch).sum()", {}, "must return looptrain.Loss"),
        (f"{METHOD}{LOSS} self.reference[batch.examples[0]]", {}, "uses_reference = True"),
        (
            f"{METHOD}  metric = looptrain.Metric('mine')\n"
            f"{LOSS} looptrain.Loss.per_token(batch, -policy.log_probs(batch))",
            {},
            "returns no mine",
        ),
        (f"{PAIRS}{PAIR_LOSS} b.log_ratio - a.log_ratio", {}, "uses_reference = True"),
        (f"{PAIRS}{PAIR_LOSS} b.tokens.detach()", {}, "has no gradient"),
        (f"{PAIRS}{PAIR_LOSS} b.log_prob - a.log_prob.mean()", {}, "depends on the other pairs"),
    ],
)
def test_a_faulty_method_is_refused_before_step_1(tiny_run, tmp_path, code, keys, message):
    (tmp_path / "mine.py").write_text(code)
    if PAIR_LOSS in code:
        keys = {"data.path": str(write_jsonl(tmp_path / "pairs.jsonl", rows_for("dpo", None)))}
    with pytest.raises(looptrain.InputError, match=message):
        looptrain.train(tiny_run({"method.name": f"{tmp_path}/mine.py:mine"}, keys))
    assert not curve(tmp_path / "run")


def test_a_default_that_toml_cannot_hold_is_kept(tiny_run):
    def capped(log_probs, cap=float("inf"), sign=torch.neg):
        return sign(log_probs).clamp(max=cap)

    own, plain = (
        looptrain.train(tiny_run({"method.name": each}, name=str(at)))
        for at, each in enumerate([capped, "sft"])
    )
    assert curve(own.output_dir) == pytest.approx(curve(plain.output_dir), rel=1e-4)


class Scaled(looptrain.Method):
    def __init__(self, scale):
        self.scale = scale

    def loss(self, policy, batch):
        return looptrain.Loss.per_token(batch, -self.scale * policy.log_probs(batch))


@pytest.mark.parametrize("eval_size", [0, 5])
def test_a_loss_that_changed_on_a_resume_is_not_compared_with_its_past(tiny_run, capsys, eval_size):
    first = {"method.name": Scaled(1), "train.time_limit": "0s"}
    assert looptrain.train(tiny_run({"data.eval_size": eval_size}, first)).status == "stopped"
    result = looptrain.train(tiny_run({"data.eval_size": eval_size, "method.name": Scaled(5)}))
    assert "losses have changed: Scaled" in capsys.readouterr().err
    assert [result.summary[key] for key in ("verdict", "warnings", "got_worse")] == [None, [], False]


def test_a_method_that_another_process_had_says_how_to_name_it(tiny_run, monkeypatch):
    run = looptrain.train(tiny_run({"method.name": Scaled(1), "train.max_steps": 1})).output_dir
    monkeypatch.setattr("looptrain.user_code._callables", {})
    with pytest.raises(looptrain.InputError, match="given as a Python function"):
        looptrain.load(run).evaluate()


def test_a_loss_with_the_wrong_sign_is_worse(tiny_run):
    result = looptrain.train(tiny_run({"method.name": lambda p: p, "train.learning_rate": 0.03}))
    assert result.summary["verdict"] == "worse" and result.summary["got_worse"]


def test_a_subclass_that_guesses_classes_is_not_better(tiny_run, tmp_path):
    rows = [{"prompt": f"Is {at} lucky?", "completion": "no" if at % 4 == 0 else "yes"} for at in range(60)]
    data = {"data.path": str(write_jsonl(tmp_path / "rows.jsonl", rows)), "data.eval_size": 20}
    changes = {"method.name": Scaled(1), "eval.samples": 3, "eval.max_new_tokens": 6}
    summary = looptrain.train(tiny_run(data, changes)).summary
    assert summary["last_eval"]["eval/loss"] < summary["first_eval"]["eval/loss"] - 1
    assert summary["verdict"] != "better" and "majority class" in summary["warnings"][-1]


def test_a_loaded_model_follows_a_new_run_in_its_folder(tiny_run):
    loaded = looptrain.load(run := looptrain.train(tiny_run(LORA, {"train.max_steps": 1})).output_dir)
    loaded.export()
    shutil.rmtree(run)
    looptrain.train(tiny_run(LORA, {"train.max_steps": 2}))
    assert (loaded.export() / "model.safetensors").exists()


def test_a_callback_sees_every_line_and_only_true_ends_the_run(tiny_run):
    seen = []

    def log(metrics):
        seen.append(dict(metrics))
        metrics.clear()
        return 17

    result = looptrain.train(tiny_run({"train.callbacks": [log, lambda metrics: metrics["step"] == 2]}))
    assert seen == result.metrics and [line["step"] for line in seen] == [0, 1, 2, 2]
    assert (result.status, result.summary["final_step"]) == ("finished", 2) and result.summary["verdict"]


def test_a_callback_ends_all_ranks_and_one_that_fails_loses_no_step(tiny_run, tmp_path):
    file = tmp_path / "mine.py"
    config = tiny_run({"train.callbacks": [f"{file}:enough"]})
    file.write_text("def enough(metrics):\n    return metrics['step'] and metrics['eval/loss'] < 0")
    with pytest.raises(looptrain.InputError, match=r"at step 1.*KeyError.*line 2 of mine.py.*train/loss"):
        looptrain.train(config)
    file.write_text("def enough(metrics):\n    return metrics['step'] == 3")
    outcome = launch_jobs(2, [config], tmp_path)
    assert outcome.returncode == 0 and "at step 1 of 5" in outcome.stderr, outcome.stderr[-6000:]
    assert len(curve(tmp_path / "run")) == 3 and (tmp_path / "run/final").is_dir()
