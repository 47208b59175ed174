"""An export is compared with what training predicted, and needs the base that was trained on."""

import hashlib
import json
import os
import shutil
from contextlib import nullcontext

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from peft.tuners import lora
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import looptrain
from looptrain.cli import main
from looptrain.config.schema import ModelConfig
from looptrain.errors import InputError, LooptrainError
from looptrain.export.check import TOP_TOKENS, Checks, divergence
from looptrain.export.formats import export_run
from looptrain.model.base import find_base
from looptrain.runs import base_identity as identity
from looptrain.runs.predictions import CheckCase, read_predictions, write_predictions
from looptrain.runs.result import load_result
from looptrain.runs.stored import StoredRun
from looptrain.storage import hashes
from tests.export.runs import checks_of, logits
from tests.runs import LORA, ROOT, settings, summary
from tests.tiny import save_model

QUICK = {"train.max_steps": 2, "train.learning_rate": 1e-2, "train.packing": "padded"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, sums_file):
    root = tmp_path_factory.mktemp("trained")
    save_model(root / "base", vocab_size=8192)  # a file of 4 MB, most of which no sample reaches
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        looptrain.train(settings("base", sums_file, "run", LORA, QUICK))
    return root


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """A copy of the run and its base, in another place."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "moved"))
    return StoredRun.existing("run")


def identified(folder):
    return identity.identify(find_base(ModelConfig(name=str(folder))))


def edit_config(base, removed=(), **changes):
    config = json.loads((base / "config.json").read_text()) | changes
    (base / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in removed}))


def as_if_saved_wrongly(run):
    """Zero the adapter, and record its new hash as if training had written that."""
    file, recorded = run.final / "adapter_model.safetensors", run.summary
    save_file({key: 0 * weight for key, weight in load_file(file).items()}, file)
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    run.summary_file.record_final(recorded.final_step, recorded.final_files | {file.name: digest})
    return StoredRun(run.path)


def change_one_weight(base):
    found = find_base(ModelConfig(name=str(base)))
    sampled, weights = identity.weights_digest(found), load_file(base / "model.safetensors")
    weights["lm_head.weight"][500, 0] += 1
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    assert identity.weights_digest(found) == sampled


def change_rope(base):
    edit_config(base, rope_parameters={"rope_type": "default", "rope_theta": 50.0})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (change_one_weight, "model.safetensors holds other weights"),
        (change_rope, "rope_theta in config.json was 10000.0 and is 50.0"),
    ],
)
def test_a_changed_base_is_refused_by_export_loading_and_resume(run, capsys, change, named):
    change(run.path.parent / "base")
    assert main(["export", "run", "--format", "merged"]) == 2
    assert named in capsys.readouterr().err and not (run.path / "merged").exists()
    with pytest.raises(InputError, match=named):
        load_result(run)
    shutil.rmtree(run.final)
    with pytest.raises(InputError, match=f"cannot continue.*{named}"):
        looptrain.train(looptrain.load_config(run.config_file))


def test_a_base_that_was_moved_and_saved_by_another_version_is_the_same(run, capsys):
    older = {"transformers_version": "4.40.0", "_name_or_path": "/elsewhere", "rope_theta": 10000.0}
    edit_config(run.path.parent / "base", ["rope_parameters", "mlp_bias"], **older)
    assert "not checked" not in checks_of(export_run(run, "merged"))
    assert "warning" not in capsys.readouterr().err


def test_an_export_is_compared_with_training_and_not_with_final(run):
    with pytest.raises(LooptrainError, match="failed its check"):
        export_run(as_if_saved_wrongly(run), "merged")


def test_a_model_that_bf16_moves_far_is_compared_without_that_rounding(tiny_run, tiny_model, monkeypatch):
    sensitive = {
        "model.name": str(tiny_model(initializer_range=0.7, num_hidden_layers=4)),
        "train.precision": "bf16",
    }
    run = StoredRun(
        looptrain.train(tiny_run(LORA, QUICK, sensitive, {"train.learning_rate": 0.05})).output_dir
    )
    assert "differs from the trained model, run in float32, by" in checks_of(export_run(run, "merged"))
    with monkeypatch.context() as patch:
        patch.setattr(lora.Linear, "merge", lambda layer: None)
        with pytest.raises(LooptrainError, match="failed its check.*run in float32"):
            export_run(run, "merged")
    with pytest.raises(LooptrainError, match="failed its check.*the trained model by"):
        export_run(as_if_saved_wrongly(run), "merged")


def test_damaged_predictions_are_named(run):
    run.predictions.write_bytes(run.predictions.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"predictions\.safetensors is damaged"):
        export_run(run, "merged")


def test_lack_of_memory_for_the_predictions_does_not_cost_the_result(run, monkeypatch, capsys):
    def too_large(model, rows):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr("looptrain.training.lifecycle.predict_cases", too_large)
    shutil.rmtree(run.final)
    assert looptrain.train(looptrain.load_config(run.config_file)).status == "finished"
    assert "predictions are not stored" in capsys.readouterr().err
    assert "not checked: what the model predicted" in checks_of(export_run(run, "merged"))


def test_the_predictions_are_those_of_the_best_step_without_dropout(tiny_run):
    diverging = {"train.learning_rate": 0.05, "train.max_steps": 5, "eval.every": 1, "eval.patience": 1}
    result = looptrain.train(tiny_run(LORA, QUICK, diverging, {"lora.dropout": 0.3}))
    assert 0 < summary(result.output_dir)["final_step"] < summary(result.output_dir)["step"]
    stock = AutoPeftModelForCausalLM.from_pretrained(result.final)
    cases = read_predictions(StoredRun(result.output_dir).predictions)
    assert len(cases) == 5
    for case in cases:
        expected = logits(stock, torch.tensor([case.prompt + case.answer]))[0, len(case.prompt) - 1 : -1]
        torch.testing.assert_close(case.log_probs, expected.log_softmax(-1), rtol=0, atol=1e-4)


@pytest.mark.parametrize("noise", [0.01, 0.5, 5.0])
def test_the_stored_likeliest_tokens_measure_a_difference_as_all_tokens_do(tmp_path, noise):
    torch.manual_seed(0)
    scores = 3 * torch.randn(1, 50_000)
    write_predictions(tmp_path / "file", [CheckCase([1], [2], scores.log_softmax(-1))])
    [case] = read_predictions(tmp_path / "file")
    top = (scores[0] + noise * torch.randn(50_000)).log_softmax(-1).topk(TOP_TOKENS)
    exported = dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    exact = divergence(scores[0].log_softmax(-1), exported)
    assert divergence(case.log_probs[0], exported) == pytest.approx(exact, rel=0.05)
    assert (tmp_path / "file").stat().st_size < 5000


@pytest.mark.parametrize(
    ("has_experts", "moved", "by", "passes"),
    [(True, 4, 3.0, True), (True, 5, 3.0, False), (False, 1, 3.0, False), (True, 1, float("nan"), False)],
)
def test_only_a_mixture_may_differ_at_a_few_positions(has_experts, moved, by, passes):
    checks = Checks(
        [CheckCase([], [0] * 16, torch.zeros(16, 4).log_softmax(-1))], 0.0, has_experts=has_experts
    )

    def predict(ids, images):
        return dict(
            enumerate(torch.tensor([by if len(ids) < moved else 0.0, 0, 0, 0]).log_softmax(-1).tolist())
        )

    with nullcontext() if passes else pytest.raises(LooptrainError, match="failed its check"):
        checks.compare_server("a server", predict, "F16")
    assert ("the 4 that differ most are left out" in "".join(checks.record)) is passes


def test_a_run_of_the_first_release_resumes_and_exports_and_says_what_is_not_checked(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "stored"))
    run = StoredRun.existing("run")
    old_signature = run.signature.as_dict()
    looptrain.train(looptrain.load_config(run.config_file))
    assert "not checked: whether the base's config and all of its weights" in capsys.readouterr().err

    # What that release leaves at the end of a run.
    run.predictions.unlink()
    run.summary_file.path.write_text(json.dumps(summary("run") | {"learning": old_signature}))
    out = export_run(run, "merged")
    for words in "not checked: what the model predicted", "not checked: whether the base", "checked: float16":
        assert words in checks_of(out)
    ids = torch.tensor([[1, 40, 41]])
    merged = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    assert (logits(merged, ids) - logits(load_result(run).model, ids)).abs().max() < 0.01

    file = tmp_path / "stored/model/model.safetensors"
    save_file({key: 2 * weight for key, weight in load_file(file).items()}, file)
    with pytest.raises(InputError, match="no longer has the weights"):
        export_run(run, "merged")


def test_a_large_file_is_hashed_once_until_it_is_written_to(tmp_path, monkeypatch):
    hashed, sha256 = [], hashes.sha256
    monkeypatch.setattr(hashes, "sha256", lambda file: hashed.append(file) or sha256(file))
    monkeypatch.setattr(hashes, "_SETTLED_SECONDS", -1)
    file = save_model(tmp_path) / "model.safetensors"
    first = identified(tmp_path)
    assert first.files == {file.name: hashlib.sha256(file.read_bytes()).hexdigest()}
    assert identified(tmp_path) == first and len(hashed) == 1

    stat = file.stat()
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert identified(tmp_path) != first


def test_a_file_in_the_hubs_cache_is_known_by_its_name(tmp_path, monkeypatch):
    file = save_model(tmp_path / "snapshot") / "model.safetensors"
    before = identified(file.parent)
    (tmp_path / "blobs").mkdir()
    file.symlink_to(file.rename(tmp_path / "blobs" / before.files[file.name]))
    monkeypatch.setattr(hashes, "sha256", None)
    assert identified(file.parent) == before


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "tokenizer.json"])
def test_a_final_with_other_weights_or_tokens_is_refused(run, name):
    with (run.final / name).open("ab") as file:
        file.write(b" ")
    with pytest.raises(InputError, match=f"{name} is gone, or is not what training wrote"):
        export_run(run, "merged")


def test_an_edited_template_is_exported_and_listed(run):
    (run.final / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "what was edited after training, in run/final: chat_template.jinja" in checks_of(
        export_run(run, "merged")
    )
