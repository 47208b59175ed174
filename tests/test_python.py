"""The public API on rows and functions that are given in Python."""

import os
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
import pandas as pd
import pytest

import looptrain
from looptrain import user_code
from looptrain.cli import main
from tests import faults
from tests.runs import LORA, QUIET, ROOT, curve, history
from tests.tiny import sums


@pytest.fixture
def config(tiny_model, tmp_path):
    def build(data, changes=None, name="python"):
        own = {"model.name": str(tiny_model()), "train.output_dir": str(tmp_path / name)}
        return looptrain.build_config({}, QUIET | LORA | own | (changes or {}), data=data)

    return build


def test_rows_train_as_their_file_does_and_resume(config, tiny_run):
    kinds = list, pd.DataFrame, datasets.Dataset.from_list
    assert len({Path(config(kind(sums(23))).data.path).read_text() for kind in kinds}) == 1
    with faults.signalled(3):
        assert looptrain.train(config(sums(23))).status == "stopped"
    resumed = looptrain.train(config(pd.DataFrame(sums(23))))
    assert history(resumed.output_dir) == history(looptrain.train(tiny_run(LORA)).output_dir)
    with pytest.raises(looptrain.InputError, match="cannot continue"):
        looptrain.train(config(sums(24)))


def test_the_run_keeps_its_rows_when_it_is_moved_and_the_cache_is_gone(config, tmp_path):
    built = config(sums(23))
    moved = shutil.move(looptrain.train(built).output_dir, tmp_path / "moved")
    Path(built.data.path).unlink()
    model = looptrain.load(moved)
    found = model.evaluate(scores=[], forgetting=False)
    assert found["tuned"]["loss"] == pytest.approx(curve(moved, "eval/loss")[-1], rel=1e-5)
    assert model.evaluate(pd.DataFrame(sums(40)[30:]), scores=[], forgetting=False)["rows"] == 10
    assert (model.export("merged") / "model.safetensors").exists()


def test_a_frames_missing_values_arrays_and_dates(config):
    frame = pd.DataFrame(
        {"a": [np.array([1, 2]), None], "b": [np.nan, 1.5], "c": pd.to_datetime(["2024-01-02", None])}
    )
    assert Path(config(frame).data.path).read_text().splitlines() == [
        '{"a": [1, 2], "b": null, "c": "2024-01-02 00:00:00"}',
        '{"a": null, "b": 1.5, "c": null}',
    ]


@pytest.mark.parametrize(
    ("data", "changes", "message"),
    [
        ({"train": []}, {}, "The rows are a dict"),
        ([{"text": object()}], {}, "Row 1: it holds a object"),
        ([], {"data.path": "a.csv"}, "not both"),
        ([], {"eval.scores": [lambda a, b: 0, lambda a, b: 1]}, "rename your function custom"),
        ([], {"eval.scores": ["bleu"]}, "name one of exact_match"),
    ],
)
def test_what_cannot_be_used_is_refused(config, data, changes, message):
    with pytest.raises(looptrain.InputError, match=message):
        config(data, changes)


def test_transforms_and_scores_may_be_callables(config, capsys):
    def known(answer, reference, *, completion):
        return reference == completion

    def build(ending):
        def transform(row):
            return row | {"completion": row["completion"] + ending}

        return config(
            sums(23), {"data.transform": transform, "eval.scores": [known], "eval.max_new_tokens": 2}
        )

    with faults.signalled(3):
        looptrain.train(build("?"))
    with pytest.raises(looptrain.InputError, match="cannot continue"):  # the same code, and other rows
        looptrain.train(build("!"))
    folder = looptrain.train(build("?")).output_dir
    assert curve(folder, "eval/known") == [1, 1]
    assert (
        looptrain.load(folder).evaluate(scores=[lambda answer, reference: 0.5], forgetting=False)["tuned"][
            "scores"
        ]["custom"]["value"]
        == 0.5
    )
    with patch.dict(user_code._callables, clear=True):  # as in another process
        assert main(["eval", str(folder), "--no-forgetting"]) == 0
    assert "known was given as a Python function" in capsys.readouterr().err


def test_predict_takes_texts_messages_and_rows(config):
    model = looptrain.load(looptrain.train(config(sums(23))).output_dir)
    [answer] = model.predict(["Why?"], max_new_tokens=5)
    chat = [{"role": "user", "content": "Why?"}]
    assert model.predict("Why?", 5) == answer and model.predict([]) == []
    assert model.predict([chat, "Why?"], 5) == [model.predict(chat, 5), answer] == [answer, answer]
    assert model.predict(pd.DataFrame({"prompt": ["Why?"], "id": [3]}), 5) == [answer]
    assert len(set(model.predict(["Why?"] * 3, 5, temperature=1.0))) == 3


@pytest.mark.slow
def test_the_example_notebook_goes_from_a_frame_to_a_verdict(tiny_model, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(ROOT / "examples/dataframe.ipynb", 4)
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    first.source += f"\nMODEL = {str(tiny_model())!r}"
    first.source += "\nimport gc, looptrain.api; gc.freeze()"  # as in conftest.py
    with patch.dict(os.environ, IPYTHONDIR=str(tmp_path), JUPYTER_RUNTIME_DIR=str(tmp_path)):
        nbclient.execute(notebook, cwd=str(tmp_path), timeout=200)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = [output["data"].get("text/html", "") for output in outputs if "data" in output]
    assert sum("Verdict: " in page and "<table" in page for page in pages) == 2
    assert any("<th>prediction</th>" in page for page in pages)
    assert any("\r100%|" in output.get("text", "") for output in outputs)


def not_in_a_download(folder, names):
    outputs = ["runs", "wandb"] if folder == str(ROOT) else []
    return shutil.ignore_patterns(".*", "__pycache__", *outputs)(folder, names)


@pytest.mark.slow
def test_the_colab_notebook_ends_in_one_block_to_send(tiny_model, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    source = shutil.copytree(ROOT, tmp_path / "copy/looptrain-main", ignore=not_in_a_download)
    archive = shutil.make_archive(tmp_path / "source", "zip", source.parent)
    notebook = nbformat.read(ROOT / "examples/colab.ipynb", 4)
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    first.source += f"\nSOURCE, MODEL, SMALL = {archive!r}, {str(tiny_model())!r}, True"
    first.source += "\nPIP_OPTIONS = ['--dry-run']"  # the environment that runs this test stays as it is
    # Two slow parts have tests of their own: the benchmark's sampler, and doctor's check of the compiler.
    [benchmark] = [cell for cell in notebook.cells if '["--small", ' in cell.source]
    benchmark.source = benchmark.source.replace('["--small", ', '["--small", "--no-sampler", ')
    folders = {"IPYTHONDIR": str(tmp_path), "JUPYTER_RUNTIME_DIR": str(tmp_path)}
    with patch.dict(os.environ, folders, CXX="no-such-compiler"):
        nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    block = "".join(output["text"] for output in notebook.cells[-1]["outputs"])
    titles = ["Install", "Doctor", "Training", "Fallbacks", "Answer", "Benchmark"]
    assert re.findall("===== (.*) =====", block) == titles
    assert re.findall(r"Exit code (\d+)", block) == ["0"] * 5 and "| looptrain |" in block
