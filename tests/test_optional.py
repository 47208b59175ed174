"""A library that one feature needs may be absent or too old. That feature says so, and the rest works."""

import importlib.metadata
import subprocess
import sys

import pytest

import looptrain
from looptrain import InputError
from tests.runs import LORA, ROOT, summary, write_config

OPTIONAL = [
    "datasets",
    "wandb",
    "bitsandbytes",
    "pyarrow",
    "openpyxl",
    "gguf",
    "rapidfuzz",
    "PIL",
    "num2words",
]
# Python takes a module that is None in sys.modules for one that is not installed.
WITHOUT_THEM = f"""
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys({OPTIONAL}))
import looptrain.cli
for module in pkgutil.walk_packages(looptrain.__path__, "looptrain."):
    if module.name != "looptrain.__main__":
        importlib.import_module(module.name)
sys.exit(looptrain.cli.main())
"""


@pytest.mark.slow
def test_a_local_file_trains_and_exports_without_any_of_them(tiny_run, tmp_path):
    config = tiny_run(LORA, {"train.max_steps": 2, "log.trackers": [], "export.formats": ["merged"]})
    command = [sys.executable, "-c", WITHOUT_THEM, "--config", write_config(config, tmp_path / "x.toml")]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert summary(tmp_path / "run")["status"] == "finished"
    assert (tmp_path / "run/merged/model.safetensors").exists()


@pytest.mark.parametrize("tracker", ["wandb", "tensorboard", "mlflow"])
def test_a_missing_tracker_warns_once_and_the_run_goes_on(tiny_run, tmp_path, monkeypatch, capsys, tracker):
    for name in {tracker, *(name for name in sys.modules if name.partition(".")[0] == tracker)}:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "torch.utils.tensorboard", raising=False)
    monkeypatch.delattr("torch.utils.tensorboard", raising=False)
    looptrain.train(tiny_run({"train.max_steps": 1, "log.trackers": [tracker]}))
    assert capsys.readouterr().err.count(f"Run `pip install {tracker}`. The run goes on") == 1
    assert summary(tmp_path / "run")["status"] == "finished"


@pytest.mark.parametrize(
    ("library", "name", "content"),
    [
        ("pyarrow", "rows.jsonl.zst", b"\x28\xb5\x2f\xfd"),
        ("openpyxl", "rows.xlsx", b"PK"),
        ("pyarrow", "rows.parquet", b"PAR1"),
    ],
)
def test_a_file_names_the_library_that_reads_it(tiny_run, tmp_path, monkeypatch, library, name, content):
    monkeypatch.setitem(sys.modules, library, None)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} needs .*{library}.*`pip install .*{library}`"):
        looptrain.train(tiny_run({"data.path": str(tmp_path / name)}))


def test_a_saved_data_set_names_datasets(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    (tmp_path / "saved").mkdir()
    for name in "state.json", "data.arrow":
        (tmp_path / "saved" / name).write_text("{}")
    with pytest.raises(InputError, match="saved needs the datasets package.*`pip install .*datasets`"):
        looptrain.train(tiny_run({"data.path": str(tmp_path / "saved")}))


@pytest.mark.parametrize("setting", [{"model.quantization": "nf4"}, {"train.optimizer": "adamw_8bit"}])
def test_a_setting_that_needs_bitsandbytes_says_so(tiny_run, monkeypatch, setting):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match=f"{next(iter(setting))}.* needs bitsandbytes.*install"):
        looptrain.train(tiny_run(LORA, setting))


@pytest.mark.parametrize("key", ["model.name", "export.formats"])
@pytest.mark.parametrize(
    ("transformers", "message"),
    [
        ("5.17.0", 'transformers 5.23 or newer, and 5.17.0 is installed.*`pip install "transformers>=5.23"`'),
        ("5.23.0", "gguf, which is not installed.*`pip install gguf`"),
    ],
)
def test_gguf_is_refused_before_training(tiny_run, tmp_path, monkeypatch, key, transformers, message):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: transformers if name == "transformers" else version(name)
    )
    monkeypatch.setitem(sys.modules, "gguf", None)
    (tmp_path / "base.gguf").write_bytes(b"GGUF")
    value = str(tmp_path / "base.gguf") if key == "model.name" else ["ollama"]
    with pytest.raises(InputError, match=f"{key}: GGUF needs {message}"):
        looptrain.train(tiny_run({key: value}))
    assert not (tmp_path / "run/final").exists()
