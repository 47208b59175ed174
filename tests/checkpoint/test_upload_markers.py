"""SageMaker's marker files come and go beside ours, at moments that we do not choose."""

import os

import pytest

import looptrain
from looptrain.runs import final
from looptrain.runs.checkpoints.load import newest_intact
from looptrain.runs.stored import StoredRun
from looptrain.runtime.processes import Processes
from looptrain.storage import files
from tests.runs import LORA

MARKERS = "weights.sagemaker-uploading", "weights.sagemaker-uploaded"


def mark(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name in MARKERS:
        (folder / name).touch()
    return folder


def test_a_marker_that_vanishes_does_not_fail_a_save(tmp_path, monkeypatch):
    flush = files.flush

    def upload_ends(path):
        for name in MARKERS:
            (files.draft_of(tmp_path / "step-1") / name).unlink(missing_ok=True)
        flush(path)

    monkeypatch.setattr(files, "flush", upload_ends)
    with files.atomic_folder(tmp_path / "step-1") as draft:
        (mark(draft) / "weights").touch()
    assert os.listdir(tmp_path / "step-1") == ["weights"]


def test_markers_are_no_part_of_the_result(tiny_run, monkeypatch):
    monkeypatch.setattr("looptrain.training.lifecycle.write_card", lambda draft, *_, **options: mark(draft))
    result = looptrain.train(tiny_run(LORA, {"train.max_steps": 1}))
    folder, hashes = StoredRun(result.output_dir), result.summary["final_files"]
    assert "adapter_model.safetensors" in hashes and not set(MARKERS) & set(hashes)
    folder.summary_file.record_final(1, hashes | {"gone.sagemaker-uploading": "0" * 64})  # as in an older run
    assert final.final_is_intact(StoredRun(folder.path))


def test_markers_make_no_folder_foreign(tiny_run, tmp_path):
    folder = StoredRun(mark(tmp_path / "run"))
    checkpoint = mark(folder.path / "checkpoints/step-1")
    folder.refuse_foreign()
    assert newest_intact(checkpoint.parent, Processes(tiny_run().train)) is None
    (folder.path / "notes.txt").touch()
    with pytest.raises(looptrain.InputError, match="such as notes.txt"):
        folder.refuse_foreign()


@pytest.mark.parametrize("change", ["vanishes", "appears"])
@pytest.mark.parametrize("name", ["step-1", ".step-1.partial"])
def test_a_folder_is_deleted_while_it_is_uploaded(tmp_path, monkeypatch, name, change):
    mark(tmp_path / name)
    unlink, draft = os.unlink, tmp_path / ".step-1.partial"

    def meanwhile(path, **options):
        monkeypatch.setattr(os, "unlink", unlink)
        unlink(path, **options) if change == "vanishes" else (draft / "late.sagemaker-uploaded").touch()
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", meanwhile)
    files.discard(tmp_path / name) if name == "step-1" else files.clean_up_after_kill(tmp_path)
    assert os.listdir(tmp_path) == []
