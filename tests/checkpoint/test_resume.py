"""Stopping, resuming, and what happens to a run folder in between."""

import errno
import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path
from stat import S_ISDIR

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import looptrain
from looptrain import cli
from looptrain.config.schema import CheckpointConfig
from looptrain.methods.metric import LOSS
from looptrain.runs.checkpoints import load, save
from looptrain.runs.checkpoints.state import TrainingState
from looptrain.runs.migrations import FORMAT_VERSION
from looptrain.runtime.processes import Processes
from looptrain.storage import files
from looptrain.storage.locks import locked_folder
from tests import faults
from tests.reference import mean_loss
from tests.runs import ANY_SIGNATURE, LORA, curve, history, planned, same_weights, settings, summary
from tests.tiny import make_model, save_model, sums, write_jsonl

DROPOUT = LORA | {"lora.dropout": 0.2, "train.epochs": 2, "checkpoint.every": 2}
PATIENT = LORA | {
    "train.epochs": 40,
    "train.learning_rate": 0.05,
    "train.schedule": "constant",
    "train.warmup": 0,
    "eval.every": 1,
    "eval.patience": 2,
    "checkpoint.keep": 1,
}


@pytest.fixture(scope="module")
def made(tiny_model, sums_file, tmp_path_factory):
    """One run that was never stopped, and one that was stopped after step 4."""
    root = tmp_path_factory.mktemp("made")
    looptrain.train(settings(tiny_model(), sums_file, root / "unbroken", DROPOUT))
    with faults.signalled(5):
        looptrain.train(settings(tiny_model(), sums_file, root / "stopped", DROPOUT))
    return root


@pytest.fixture
def stopped(made, tmp_path):
    return shutil.copytree(made / "stopped", tmp_path / "run")


def newest_in(folder):
    return load.newest_intact(folder, Processes(settings("model", "data", folder).train))


def assert_ends_as_unbroken(config, made):
    result = looptrain.train(config)
    assert history(result.output_dir) == history(made / "unbroken")
    assert same_weights(result.output_dir, made / "unbroken")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def steps_kept(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


@pytest.mark.parametrize(
    "step",
    [1, pytest.param(4, marks=pytest.mark.oldest), 6],
    ids=["before step 1", "in an epoch", "at an epoch's end"],
)
@pytest.mark.probed
def test_a_resume_is_bit_identical(tiny_run, made, step, capsys):
    with faults.signalled(step):
        result = looptrain.train(tiny_run(DROPOUT))
    assert (result.status, result.summary["status"], result.summary["step"], result.final) == (
        "stopped",
        "stopped",
        step - 1,
        None,
    )
    assert "Run the same command again" in capsys.readouterr().err
    assert_ends_as_unbroken(tiny_run(DROPOUT), made)


@pytest.mark.oldest
@pytest.mark.parametrize("optimizer", ["adamw_8bit", "paged_adamw_8bit", "adafactor", "muon"])
def test_every_optimizer_resumes_exactly(tiny_run, tiny_model, optimizer):
    """The other tests resume AdamW. tests/gpu resumes paged_adamw."""
    changes = {
        "train.max_steps": 4,
        "train.optimizer": optimizer,
        "model.name": str(tiny_model("gpt2", attn_pdrop=0.1, resid_pdrop=0.1)),
    }
    unbroken = looptrain.train(tiny_run(changes, name="unbroken"))
    with faults.signalled(3):
        looptrain.train(tiny_run(changes))
    assert same_weights(looptrain.train(tiny_run(changes)).output_dir, unbroken.output_dir)


def test_a_stop_in_an_evaluation_repeats_that_evaluation(tiny_run, made):
    steps = []
    with faults.hooked(
        on_step=lambda number, _: steps.append(number),
        on_held_out=lambda _: steps and signal.raise_signal(signal.SIGINT),
    ):
        assert looptrain.train(tiny_run(DROPOUT)).summary["step"] == 5
    assert_ends_as_unbroken(tiny_run(DROPOUT), made)


def test_a_stop_file_stops_the_run_once(tiny_run, made, stopped):
    (stopped / "STOP").touch()
    assert looptrain.train(tiny_run(DROPOUT)).status == "stopped"
    assert_ends_as_unbroken(tiny_run(DROPOUT), made)


def test_any_time_limit_makes_progress(tiny_run, stopped):
    assert looptrain.train(tiny_run(DROPOUT, {"train.time_limit": "0.001s"})).summary["step"] == 5
    assert 5 in steps_kept(stopped / "checkpoints")


def test_an_exception_saves_the_last_step_and_marks_the_run_failed(tiny_run, made, tmp_path):
    with faults.crash(4), pytest.raises(ZeroDivisionError):
        looptrain.train(tiny_run(DROPOUT))
    assert (summary(tmp_path / "run")["status"], steps_kept(tmp_path / "run/checkpoints")) == (
        "failed",
        [2, 3],
    )
    assert_ends_as_unbroken(tiny_run(DROPOUT), made)


def test_half_an_update_is_never_saved(tiny_run, made, stopped, monkeypatch):
    def half_step(self):
        self.param_groups[0]["params"][0].data += 1
        raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(torch.optim.AdamW, "step", half_step)
        looptrain.train(tiny_run(DROPOUT))
    assert_ends_as_unbroken(tiny_run(DROPOUT), made)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "missing": Path.unlink,
    "cut": lambda file: file.write_bytes(file.read_bytes()[:50]),
    "altered": flip_a_bit,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["shard-0.safetensors", "state.json", "manifest.json"])
def test_a_damaged_checkpoint_is_reported_and_set_aside(stopped, name, damage, capsys):
    DAMAGE[damage](stopped / "checkpoints/step-4" / name)
    assert newest_in(stopped / "checkpoints").state.step == 2
    assert "step-4 is damaged" in capsys.readouterr().err
    assert (stopped / "checkpoints/damaged-step-4-1").is_dir()


def test_a_run_continues_from_the_one_before_a_damaged_checkpoint(tiny_run, made, stopped):
    flip_a_bit(stopped / "checkpoints/step-4/shard-0.safetensors")
    assert_ends_as_unbroken(tiny_run(DROPOUT), made)


@pytest.mark.parametrize("stop_in_step", [6, 99], ids=["at a stop", "on schedule"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(tiny_run, made, stopped, monkeypatch, stop_in_step):
    def fill(tensors):
        yield b"half"
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(stopped / "checkpoints")
    with (
        monkeypatch.context() as patch,
        faults.signalled(stop_in_step),
        pytest.raises(looptrain.LooptrainError, match="No space left.*Free some disk space"),
    ):
        patch.setattr("looptrain.runs.checkpoints.shards.safetensors_bytes", fill)
        looptrain.train(tiny_run(DROPOUT, {"checkpoint.keep": 1, "eval.every": 100}))
    assert (summary(stopped)["status"], contents(stopped / "checkpoints")) == ("failed", before)
    assert_ends_as_unbroken(tiny_run(DROPOUT), made)


def test_a_disk_that_fails_only_at_the_flush_fails_the_run(tiny_run, made, stopped, monkeypatch):
    flush = files.flush

    def fail(path):
        if path.suffix == ".safetensors":
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        flush(path)

    before = contents(stopped / "checkpoints")
    with (
        monkeypatch.context() as patch,
        pytest.raises(looptrain.LooptrainError, match="step-5.*quota exceeded"),
    ):
        patch.setattr(files, "flush", fail)
        looptrain.train(tiny_run(DROPOUT, {"checkpoint.keep": 1}))
    assert (summary(stopped)["status"], contents(stopped / "checkpoints")) == ("failed", before)
    assert_ends_as_unbroken(tiny_run(DROPOUT), made)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EFBIG])
def test_a_full_disk_outside_a_save_is_a_message_too(stopped, monkeypatch, capsys, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("looptrain.reporting.reporter.append_line", fail)
    assert cli.main(["--config", str(stopped / "config.toml"), "--train.output_dir", str(stopped)]) == 1
    assert f"{os.strerror(code)}. Free some disk space" in capsys.readouterr().err


def test_training_goes_on_while_a_save_reaches_the_disk(tiny_run, tmp_path, monkeypatch):
    kept = save.CheckpointWriter(
        tmp_path, CheckpointConfig(keep=1), Processes(tiny_run().train), ANY_SIGNATURE
    )
    state, model, disk = TrainingState("id"), make_model(), threading.Event()
    kept.begin(state, model, [])
    kept.wait_until_durable()
    monkeypatch.setattr(files, "flush", lambda _: disk.wait(60))
    state.record_step(applied=True)
    kept.begin(state, model, [])
    then = model.lm_head.weight.detach().clone()
    model.lm_head.weight.data += 1
    state.record_step(applied=True)
    assert steps_kept(tmp_path) == [0]
    disk.set()
    kept.wait_until_durable()
    saved = newest_in(tmp_path)
    saved.load(model)
    assert (steps_kept(tmp_path), saved.state.step) == ([1], 1)
    assert torch.equal(model.lm_head.weight, then)


def test_what_a_kill_leaves_in_the_middle_of_a_save(stopped):
    folder = stopped / "checkpoints"
    shutil.copytree(folder / "step-2", folder / ".step-6.partial")
    (folder / "step-4").rename(folder / ".step-4.replaced")
    assert newest_in(folder).state.step == 4
    assert sorted(path.name for path in folder.iterdir()) == ["step-2", "step-4"]


def test_a_checkpoint_holds_only_what_is_trained_and_no_pickle(stopped):
    folder = stopped / "checkpoints/step-4"
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors"}
    assert all("lora_" in name for name in load_file(folder / "shard-0.safetensors"))


def test_a_newer_format_is_refused(tiny_run, stopped):
    manifest = stopped / "checkpoints/step-4/manifest.json"
    manifest.write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(looptrain.InputError, match="newer looptrain.*Upgrade"):
        looptrain.train(tiny_run(DROPOUT))
    assert manifest.exists()


@pytest.mark.parametrize(
    "key", ["train.global_batch_size", "train.learning_rate", "data.limit", "lora.rank", "train.seed"]
)
def test_a_change_in_the_runs_signature_is_refused(tiny_run, stopped, key):
    before = contents(stopped)
    with pytest.raises(looptrain.InputError, match=f"{key} was .* and is 20.*--train.init_from .*step-4"):
        looptrain.train(tiny_run(DROPOUT, {key: 20}))
    assert contents(stopped) == before


def test_other_content_under_the_same_path_is_refused(tiny_run, tmp_path):
    data, model = write_jsonl(tmp_path / "rows.jsonl", sums(23)), save_model(tmp_path / "model")
    config = tiny_run(LORA, {"data.path": str(data), "model.name": str(model)})
    with faults.signalled(2):
        looptrain.train(config)
    write_jsonl(data, sums(23, seed=1))
    with pytest.raises(looptrain.InputError, match="tokens under data.path have changed"):
        looptrain.train(config)
    write_jsonl(data, sums(23))
    save_model(model, initializer_range=0.2)
    with pytest.raises(looptrain.InputError, match="weights under model.name have changed"):
        looptrain.train(config)


def test_paths_layout_and_logging_may_change(tiny_run, made, stopped, tiny_model, sums_file, tmp_path):
    moved = {
        "model.name": str(shutil.copytree(tiny_model(), tmp_path / "m")),
        "data.path": str(shutil.copy(sums_file, tmp_path)),
    }
    assert_ends_as_unbroken(
        tiny_run(DROPOUT, moved, {"train.gradient_checkpointing": True, "log.every": 5}), made
    )


def test_a_new_run_can_start_from_a_checkpoints_weights(tiny_run, made):
    start = {"train.init_from": str(made / "unbroken/checkpoints/step-10"), "train.max_steps": 1}
    result = looptrain.train(tiny_run(DROPOUT, start))  # dropout picks the kernels, and so the rounding
    assert curve(result.output_dir, "eval/loss")[0] == curve(made / "unbroken", "eval/loss")[-1]
    with pytest.raises(looptrain.InputError, match="does not hold the weights that this run trains"):
        looptrain.train(tiny_run(start, name="full"))


def test_a_finished_run_says_so_and_changes_nothing(made, capsys):
    before = contents(made / "unbroken")
    assert looptrain.train(looptrain.load_config(made / "unbroken/config.toml")).status == "finished"
    assert "already finished" in capsys.readouterr().err
    assert contents(made / "unbroken") == before


def test_a_damaged_final_is_made_again(tiny_run, made, tmp_path, capsys):
    flip_a_bit(shutil.copytree(made / "unbroken", tmp_path / "run") / "final/adapter_model.safetensors")
    assert_ends_as_unbroken(tiny_run(DROPOUT), made)
    assert "set aside as damaged-final-1" in capsys.readouterr().err


def test_an_edited_final_is_not_moved_by_a_start_that_is_refused(tiny_run, made, tmp_path):
    run = shutil.copytree(made / "unbroken", tmp_path / "run")
    (run / "final/generation_config.json").write_text("{}")
    before = contents(run / "final")
    with pytest.raises(looptrain.InputError, match=r"train\.epochs was 2 and is 3"):
        looptrain.train(tiny_run(DROPOUT, {"train.epochs": 3}))
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(looptrain.InputError, match="no checkpoint is left.*move it away"):
        looptrain.train(tiny_run(DROPOUT))
    assert (contents(run / "final"), history(run)) == (before, history(made / "unbroken"))
    shutil.rmtree(run / "final")
    assert_ends_as_unbroken(tiny_run(DROPOUT), made)


def test_a_failed_export_needs_no_checkpoint_and_no_training(tiny_run, tmp_path, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    exported, run = LORA | {"export.formats": ["merged"], "train.max_steps": 2}, tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(looptrain.LooptrainError, match="No space left"):
        patch.setattr("looptrain.export.formats.write_merged", fill)
        looptrain.train(tiny_run(exported))
    shutil.rmtree(run / "checkpoints")
    before = contents(run / "final"), (run / "metrics.jsonl").read_bytes()
    with pytest.raises(looptrain.InputError, match=r"train\.learning_rate was"):
        looptrain.train(tiny_run(exported, {"train.learning_rate": 0.1}))
    assert looptrain.train(tiny_run(exported)).summary["status"] == "finished"
    assert (contents(run / "final"), (run / "metrics.jsonl").read_bytes()) == before
    assert (run / "merged/model.safetensors").exists()


def test_a_checkpoint_folder_that_is_not_mounted_yet_costs_nothing(tiny_run, made, tmp_path):
    config = tiny_run(DROPOUT, {"checkpoint.dir": str(tmp_path / "volume/saved")})
    with faults.signalled(3):
        looptrain.train(config)
    (tmp_path / "volume").rename(tmp_path / "away")
    with pytest.raises(looptrain.InputError, match="saved is gone. Mount it"):
        looptrain.train(config)
    (tmp_path / "away").rename(tmp_path / "volume")
    assert_ends_as_unbroken(config, made)


def test_a_best_that_fails_to_reach_the_disk_once_is_not_lost(tiny_run, monkeypatch):
    unbroken = looptrain.train(tiny_run(PATIENT, name="unbroken"))
    best, flush, failures = unbroken.summary["final_step"], files.flush, []

    def fail_once(path):
        if path.name == f".step-{best}.partial" and not failures:
            failures.append(path)
            time.sleep(0.3)  # long enough for the next step, were it taken
            raise OSError(errno.EIO, "Input/output error")
        flush(path)

    monkeypatch.setattr(files, "flush", fail_once)
    with pytest.raises(looptrain.LooptrainError, match="Input/output error.*Check the disk"):
        looptrain.train(tiny_run(PATIENT))
    assert same_weights(looptrain.train(tiny_run(PATIENT)).output_dir, unbroken.output_dir)


def test_a_damaged_best_is_reported_and_the_run_still_ends(tiny_run, capsys):
    first = looptrain.train(tiny_run(PATIENT))
    best, last = first.summary["final_step"], first.summary["step"]
    flip_a_bit(first.output_dir / f"checkpoints/step-{best}/shard-0.safetensors")
    shutil.rmtree(first.final)
    assert looptrain.train(tiny_run(PATIENT)).summary["final_step"] == last != best
    assert f"The weights of step {last} are the result instead" in capsys.readouterr().err


def test_a_mount_that_refuses_hints_flushed_folders_and_a_first_rename(tiny_run, made, stopped, monkeypatch):
    fsync, replace, refused = os.fsync, Path.replace, set()

    def invalid(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    def busy_at_first(source, target):
        if target not in refused:
            refused.add(target)
            raise PermissionError(errno.EACCES, "It is in use")
        return replace(source, target)

    monkeypatch.setattr(
        os, "fsync", lambda file: (invalid if S_ISDIR(os.fstat(file).st_mode) else fsync)(file)
    )
    monkeypatch.setattr(os, "posix_fadvise", invalid, raising=False)
    monkeypatch.setattr(Path, "replace", busy_at_first)
    assert_ends_as_unbroken(tiny_run(DROPOUT), made)
    assert {stopped / "summary.json", stopped / "checkpoints/step-6", stopped / "final"} <= refused


def test_two_runs_cannot_share_a_folder(tiny_run, stopped):
    with locked_folder(stopped), pytest.raises(looptrain.InputError, match="Another run is using"):
        looptrain.train(tiny_run(DROPOUT))


@pytest.mark.parametrize("name", ["notes.txt", "summary.json", "config.toml"])
def test_a_folder_that_is_not_ours_is_left_alone(tiny_run, tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text("{}")
    with pytest.raises(looptrain.InputError, match=f"not a looptrain run's, such as {name}"):
        looptrain.train(tiny_run())
    assert [path.name for path in (tmp_path / "run").iterdir()] == [name]


def test_another_programs_checkpoints_are_left_alone(tiny_run, tmp_path):
    theirs = tmp_path / "shared/step-100"
    theirs.mkdir(parents=True)
    for name in "model.pt", "state.json":
        (theirs / name).write_text("{}")
    before = contents(theirs.parent)
    with pytest.raises(looptrain.InputError, match="step-100 is not a looptrain checkpoint.*checkpoint.dir"):
        looptrain.train(tiny_run({"checkpoint.dir": str(theirs.parent)}))
    assert contents(theirs.parent) == before


def test_a_start_that_was_cut_short_leaves_the_folder_usable(tiny_run, tmp_path):
    inside = LORA | {"checkpoint.dir": str(tmp_path / "run/saved/here"), "train.max_steps": 1}
    with pytest.raises(looptrain.InputError, match="nowhere"):
        looptrain.train(tiny_run(inside, {"lora.targets": ["nowhere"]}))
    assert looptrain.train(tiny_run(inside)).status == "finished"


@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_run_outlives_its_summary(tiny_run, made, stopped, tmp_path, damage):
    elsewhere = {"checkpoint.dir": str((stopped / "checkpoints").rename(tmp_path / "spot"))}
    DAMAGE[damage](stopped / "summary.json")
    assert_ends_as_unbroken(tiny_run(DROPOUT, elsewhere), made)


def test_a_checkpoint_that_cannot_be_read_now_is_not_given_up(stopped, monkeypatch):
    def fail(file):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(files, "sha256", fail)
    with pytest.raises(looptrain.InputError, match="Input/output error.*move .*step-4 away"):
        newest_in(stopped / "checkpoints")
    assert steps_kept(stopped / "checkpoints") == [2, 4]


def test_the_history_is_on_the_disk_before_its_checkpoint(tiny_run, tmp_path, monkeypatch):
    fsync, flushed = os.fsync, []
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append(os.fstat(file)) or fsync(file))
    looptrain.train(tiny_run(LORA, {"train.max_steps": 2}))
    order = [(each.st_ino, each.st_size) for each in flushed]
    metrics, shard = (
        (tmp_path / "run" / name).stat()
        for name in ("metrics.jsonl", "checkpoints/step-2/shard-0.safetensors")
    )
    assert order.index((metrics.st_ino, metrics.st_size)) < order.index((shard.st_ino, shard.st_size))


def test_checkpoints_elsewhere_are_enough_to_continue(tiny_run, made, stopped, tmp_path):
    elsewhere = {"checkpoint.dir": str((stopped / "checkpoints").rename(tmp_path / "spot"))}
    result = looptrain.train(tiny_run(DROPOUT, elsewhere, name="new machine"))
    assert curve(result.output_dir) == curve(made / "unbroken")[4:]
    assert result.summary["run_id"] == summary(stopped)["run_id"]
    with pytest.raises(looptrain.InputError, match=r"choose another train\.output_dir and checkpoint\.dir"):
        looptrain.train(tiny_run(DROPOUT, elsewhere, {"train.seed": 1}, name="another run"))


def test_another_checkpoint_folder_does_not_start_the_run_again(tiny_run, stopped, tmp_path):
    with pytest.raises(looptrain.InputError, match="move the checkpoints from .*run/checkpoints to"):
        looptrain.train(tiny_run(DROPOUT, {"checkpoint.dir": str(tmp_path / "empty")}))
    assert len(curve(stopped)) == 4


def test_the_best_and_the_latest_remain(tiny_run, tmp_path):
    kept = save.CheckpointWriter(
        tmp_path, CheckpointConfig(keep=1), Processes(tiny_run().train), ANY_SIGNATURE
    )
    state, model = TrainingState("id"), make_model()
    for loss in 3, 1, 2, 4:
        state.record_step(applied=True)
        line = {"step": state.step, "eval/loss": loss}
        state.record_evaluation(line, LOSS.beats(line, state.best_eval))
        kept.begin(state, model, [])
    kept.wait_until_durable()
    assert steps_kept(tmp_path) == [2, 4]


def test_an_old_checkpoint_that_is_in_use_does_not_end_the_run(tiny_run, made, stopped, monkeypatch, capsys):
    def refuse(folder):
        raise PermissionError(errno.EACCES, "It is in use")

    monkeypatch.setattr(files, "discard", refuse)
    assert_ends_as_unbroken(tiny_run(DROPOUT), made)
    assert "step-2 could not be deleted: It is in use" in capsys.readouterr().err


def test_a_duration_counts_from_the_last_save(tiny_run, tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(save, "monotonic", lambda: now[0])
    kept = save.CheckpointWriter(tmp_path, CheckpointConfig(), Processes(tiny_run().train), ANY_SIGNATURE)

    def due_at(second):
        now[0] = second
        return kept.due(1, ends_epoch=True)

    assert [due_at(599), due_at(650)] == [False, True]
    kept.begin(TrainingState("id"), make_model(), [])
    kept.wait_until_durable()
    assert [due_at(1249), due_at(1250)] == [False, True]


def test_the_last_step_is_evaluated_saved_and_reloads(tiny_run, tmp_path):
    base = save_model(tmp_path / "base")
    (base / "generation_config.json").write_text(
        json.dumps({"do_sample": False, "temperature": 0.6, "top_p": 0.9})
    )
    config = tiny_run({"model.name": str(base), "train.max_steps": 7, "checkpoint.every": 5, "eval.every": 5})
    result = looptrain.train(config)
    assert [line["step"] for line in result.metrics if "eval/loss" in line] == [0, 5, 7]
    assert steps_kept(result.output_dir / "checkpoints") == [5, 7]
    reloaded = AutoModelForCausalLM.from_pretrained(result.final)
    assert mean_loss(reloaded, planned(config)[1]) == pytest.approx(result.metrics[-1]["eval/loss"], rel=1e-5)
