"""A model that overflows in fp16, on a device whose automatic precision that is. The CPU is made one."""

import gc
import io
import shutil
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

import looptrain
from looptrain import cli
from looptrain.doctor.own_run import OwnRun
from looptrain.errors import NotFiniteError
from looptrain.model import assemble, load_shards
from looptrain.rollouts.sampler import Sampler
from looptrain.runs import result as loading
from looptrain.runs.predictions import predict_cases
from looptrain.runtime import device as devices
from tests.runs import LORA, curve
from tests.tiny import make_model, make_tokenizer, write_jsonl

NOTICE = "overflows in fp16, so it is loaded again in fp32"
PROMPTS = ["What is 1 plus 1?", "What is 20 plus 6?"]


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture(scope="module")
def loud(tmp_path_factory):
    """A model whose MLPs give values above fp16's largest, as Gemma 3's do."""
    folder, model = tmp_path_factory.mktemp("loud"), make_model()
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data.fill_(2000)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run(device, tiny_run, monkeypatch):
    """`run(changes)` is the config of two steps of LoRA, on a device where `auto` means fp16."""
    if device == "cpu" or torch.cuda.get_device_capability() >= (8, 0):
        own = devices._choose_precision
        monkeypatch.setattr(
            devices,
            "_choose_precision",
            lambda *given: devices.AUTOMATIC_FP16 if given[-1] == "auto" else own(*given),
        )
    common = {"train.device": device, "train.precision": "auto", "train.max_steps": 2, "train.compile": False}
    return lambda *changes, name="run": tiny_run(LORA, common, *changes, name=name)


@pytest.fixture
def loads(monkeypatch):
    """The dtype of each model that is loaded. No earlier model may still take memory by then."""
    dtypes, weights, load = [], [], assemble.load_model

    def noting(*given, **named):
        assert not any(weight() is not None for weight in weights)
        model = load(*given, **named)
        dtypes.append(model.dtype)
        weights.append(weakref.ref(model.get_input_embeddings().weight))
        return model

    def start():
        gc.collect()
        for module in assemble, load_shards, loading:
            monkeypatch.setattr(module, "load_model", noting)
        return dtypes

    return start


def as_if_trained_in_bf16(trained):
    """On another card, so that the run's folder holds no sign of the overflow."""
    for file in trained.output_dir / "config.toml", trained.output_dir / "summary.json":
        file.write_text(file.read_text().replace('"fp32"', '"bf16"'))
    return trained.output_dir


def test_training_goes_on_in_fp32_and_so_does_a_resume(run, loud, loads, capsys):
    changes = {"model.name": loud, "checkpoint.every": 1, "checkpoint.keep": 9}
    exact = curve(looptrain.train(run(changes, {"train.precision": "fp32"}, name="exact")).output_dir)
    dtypes = loads()
    trained = looptrain.train(run(changes))
    assert dtypes == [torch.float16, torch.float32] and capsys.readouterr().err.count(NOTICE) == 1
    assert trained.summary["choices"]["precision"] == {"value": "fp32", "reason": "fp16 overflowed"}
    assert curve(trained.output_dir) == pytest.approx(exact, rel=1e-4)

    shutil.rmtree(trained.final)
    shutil.rmtree(trained.output_dir / "checkpoints" / "step-2")
    resumed = looptrain.train(run(changes))
    assert resumed.summary["choices"]["precision"]["value"] == "fp32"
    assert curve(resumed.output_dir) == pytest.approx(exact, rel=1e-4)

    dtypes.clear()
    looptrain.load(resumed.output_dir).predict(PROMPTS, 2)
    assert dtypes == [torch.float32]


def test_a_precision_that_was_set_is_not_replaced(run, loud):
    with pytest.raises(looptrain.InputError, match='overflows in fp16.* = "auto" or "fp32"'):
        looptrain.train(run({"model.name": loud, "train.precision": "fp16"}))


def test_a_teacher_that_overflows_takes_the_run_to_fp32(run, loud):
    trained = looptrain.train(run({"method.name": "distill", "method.teacher": loud}))
    assert trained.summary["choices"]["precision"]["value"] == "fp32"
    assert torch.tensor(curve(trained.output_dir)).isfinite().tolist() == [True, True]


def test_doctor_starts_the_run_as_training_would(run, loud, tmp_path):
    assert "loads in fp32" in OwnRun(run({"model.name": loud}), tmp_path).starts()


def test_a_result_from_another_card_answers_and_is_measured_in_fp32(run, loud, loads, capsys):
    trained = looptrain.train(run({"model.name": loud, "train.precision": "fp32"}))
    options = {"limit": 2, "max_new_tokens": 2, "forgetting": False}
    answers = looptrain.load(trained.output_dir).predict(PROMPTS, 4)
    rows = looptrain.load(trained.output_dir).evaluate(**options).row_results
    model, dtypes = looptrain.load(as_if_trained_in_bf16(trained)), loads()
    assert model.predict(PROMPTS, 4) == answers == model.predict(PROMPTS, 4)
    assert dtypes == [torch.float16, torch.float32] and capsys.readouterr().err.count(NOTICE) == 1
    assert model.evaluate(**options).row_results == rows


def test_predictions_from_nan_are_not_kept_for_checking_exports(device, loud):
    model = AutoModelForCausalLM.from_pretrained(loud, dtype=torch.float16).to(device)
    with pytest.raises(looptrain.LooptrainError, match="logits are not finite"):
        predict_cases(model, [{"prompt": [5, 6, 7], "reference": [8]}])


@pytest.mark.parametrize("command", ["predict", "chat"])
def test_an_overflow_on_a_later_prompt_is_answered_in_fp32(
    run, loads, command, tmp_path, monkeypatch, capsys
):
    folder, answer, answered = looptrain.train(run()).output_dir, Sampler.answer, []

    def overflowing(sampler, *given, **named):
        if sampler.policy.dtype == torch.float16:
            raise NotFiniteError("The logits are not finite.")
        answered.append(sampler.policy.dtype)
        return answer(sampler, *given, **named)

    monkeypatch.setattr(Sampler, "answer", overflowing)
    monkeypatch.setattr("sys.stdin", io.StringIO(PROMPTS[0]))
    rows, dtypes = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": PROMPTS[0]}]), loads()
    files = ["--data", str(rows), "--out", str(tmp_path / "out.jsonl")] if command == "predict" else []
    assert cli.main([command, str(folder), *files, "--max-new-tokens", "2"]) == 0
    assert dtypes == [torch.float16, torch.float32] and answered == [torch.float32]
    assert capsys.readouterr().err.count(NOTICE) == 1


def test_an_answer_that_overflows_in_mid_run_is_given_again_in_fp32(run, loads, monkeypatch, capsys):
    sample, evaluations, dtypes = Sampler.sample, [], loads()

    def overflowing_later(self, *given, **named):
        evaluations.append(self.policy.dtype)
        if evaluations == [torch.float16] * 2:
            raise NotFiniteError("planted")
        return sample(self, *given, **named)

    monkeypatch.setattr(Sampler, "sample", overflowing_later)
    changes = {"eval.every": 1, "eval.samples": 2, "eval.max_new_tokens": 2, "eval.forgetting": False}
    result = looptrain.train(run(changes))
    assert dtypes == [torch.float16, torch.float32] and capsys.readouterr().err.count(NOTICE) == 1
    assert result.status == "finished" and not result.summary.get("error")
    assert [len(curve(result.output_dir, key)) for key in ("train/loss", "eval/loss")] == [2, 3]
