"""The real clients: W&B offline or against a server on loopback, TensorBoard and MLflow on local files."""

import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
import wandb
from accelerate import PartialState
from accelerate.tracking import WandBTracker

import looptrain
from looptrain.runs.history import read_lines
from tests.reporting.runs import crash_and_resume, evaluate, open_reporter, step_line
from tests.runs import LORA
from tests.tiny import write_jsonl

ALL = {"log.trackers": ["wandb", "tensorboard", "mlflow"]}
WANDB = {"log.trackers": ["wandb"], "log.data_text": True}


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(home))
    for name in ("WANDB_API_KEY", "WANDB_DIR", "NETRC", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    PartialState(cpu=True)
    wandb.teardown()  # it reads the environment once
    yield
    wandb.teardown()


@pytest.fixture
def refusing_server():
    class Refuse(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_error(401)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def leet(*words):
    return json.loads(subprocess.run(["wandb", "leet", *words], capture_output=True, check=True).stdout)


def run_record(folder):
    printed = subprocess.run(["wandb", "leet", "inspect", "--json", folder], capture_output=True, check=True)
    return next(record["run"] for record in map(json.loads, printed.stdout.splitlines()) if "run" in record)


def offline_runs(path):
    return sorted((path / "wandb").glob("offline-run-*"))


def files_holding(text, *folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in files if text.encode() in path.read_bytes()]


@pytest.mark.oldest
def test_wandb_keeps_one_id_and_logs_the_lost_steps_again(tmp_path):
    crash_and_resume(tmp_path, **WANDB)
    first, second = offline_runs(tmp_path)
    history = leet("history", "--keys", "step,train/loss,speed/tokens_per_second", second)
    assert history["axes"]["train/loss"] == history["axes"]["speed/tokens_per_second"] == "step"
    logged = [(row["step"], row["train/loss"]) for row in history["rows"] if "train/loss" in row]
    assert logged == [(5, 0.5), (6, 0.25)]
    failed, finished = leet("summary", first), leet("summary", second)
    assert failed["run_id"] == finished["run_id"] == "abc123"
    assert (failed["exit_code"], finished["exit_code"]) == (1, 0)
    assert finished["config"]["train.seed"] == 42 and finished["config"]["chosen.precision"] == "fp32"
    # Step 3 was evaluated before the crash, and step 5's lower loss was lost with it.
    assert finished["summary"]["eval/best_loss"] == 1.0
    assert (finished["summary"]["data/rows"], finished["summary"]["data/dropped"]) == (40, 1)
    table = second / "files" / finished["summary"]["eval/generations"]["path"]
    assert [(row[0], row[3][-1], row[4][-1]) for row in json.loads(table.read_text())["data"]] == [
        (step, "0", str(step)) for step in (0, 3, 6)
    ]
    # `wandb sync` reads this record to learn whether it continues a run or replaces it.
    for folder in first, second:
        assert run_record(folder)["resume"]


def test_wandbs_summary_has_the_verdict(tiny_run):
    result = looptrain.train(tiny_run(WANDB))
    [folder] = offline_runs(result.output_dir)
    tracked, change = leet("summary", folder)["summary"], result.summary["comparison"]["difference"]["loss"]
    assert tracked["verdict"] == "better" and "5 of 5 rows improved" in tracked["verdict_text"]
    assert [tracked[f"change/loss{part}"] for part in ("", "_low", "_high", "_rows")] == pytest.approx(
        [change["value"], *change["interval"], 5]
    )


def test_wandb_has_a_grpo_runs_rewards_and_no_eval_loss(method_run, tmp_path):
    result = looptrain.train(method_run("grpo", tmp_path / "run", WANDB, {"eval.samples": 5}))
    [folder] = offline_runs(result.output_dir)
    tracked = leet("summary", folder)["summary"]
    assert tracked["eval/best_reward"] == result.summary["best_eval"]["eval/reward"]
    assert "change/reward" in tracked and not {"eval/loss", "eval/best_loss", "change/loss"} & set(tracked)
    table = json.loads((folder / "files" / tracked["eval/generations"]["path"]).read_text())
    last = [row[table["columns"].index("reward")] for row in table["data"] if row[0] == 2]
    assert sum(last) / 5 == pytest.approx(result.summary["last_eval"]["eval/reward"])


def test_wandbs_files_grow_as_the_evaluations_do(tmp_path):
    def size(evaluations):
        reporter = open_reporter(tmp_path / str(evaluations), **WANDB)
        for step in range(evaluations):
            evaluate(reporter, step, 1.0, text="long " * 1000)
        reporter.close("finished")
        [folder] = offline_runs(tmp_path / str(evaluations))
        steps = [{row[0] for row in json.loads(f.read_text())["data"]} for f in folder.rglob("generations*")]
        assert all({step} in steps for step in range(evaluations))
        return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())

    assert size(12) < 4.2 * size(3)


@pytest.mark.oldest
def test_tensorboard_and_mlflow_each_continue_one_run(tmp_path):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    crash_and_resume(tmp_path, **{"log.trackers": ["tensorboard", "mlflow"], "log.data_text": True})
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]
    assert events.Scalars("train/loss")[-1].value == 0.25
    assert "answer 6" in str(events.Tensors("generations/1/text_summary")[-1].tensor_proto)

    client = MlflowClient((tmp_path / "mlflow").as_uri())
    [run] = client.search_runs([client.get_experiment_by_name("looptrain").experiment_id])
    assert run.info.status == "FINISHED" and run.data.params["train.seed"] == "42"
    assert run.data.metrics["train/loss"] == run.data.metrics["train/loss.a _b_"] == 0.25
    assert files_holding("answer 6", tmp_path / "mlflow")


@pytest.mark.parametrize("data_text", [True, False])
def test_one_setting_keeps_all_data_text_out(tmp_path, monkeypatch, data_text):
    monkeypatch.setattr(sys, "argv", ["looptrain", "--data.system", "CONFIDENTIAL argument"])
    sources = [{"path": "a.jsonl"}, {"path": "b.jsonl", "system": "CONFIDENTIAL source"}]
    tables = {"model": {"name": "tiny"}, "data": {"sources": sources, "system": "CONFIDENTIAL system"}}
    settings = ALL | {"log.data_text": data_text, "log.artifact": True}
    reporter = open_reporter(tmp_path, tables=tables, **settings)
    evaluate(reporter, 0, 2.0)
    evaluate(reporter, 1, 1.0)
    (tmp_path / "final").mkdir()
    (tmp_path / "final/adapter_model.safetensors").write_text("weights")
    (tmp_path / "final/adapter_model.safetensors.sagemaker-uploaded").touch()
    (tmp_path / "final/prompting.json").write_text("CONFIDENTIAL system")
    reporter.close("finished")
    for name in ALL["log.trackers"]:
        assert bool(files_holding("CONFIDENTIAL", tmp_path / name)) == data_text
    assert files_holding("adapter_model.safetensors", tmp_path / "wandb")
    assert not files_holding("sagemaker-uploaded", tmp_path / "wandb")
    assert bool(files_holding("prompting.json", tmp_path / "wandb")) == data_text
    assert "CONFIDENTIAL" in (tmp_path / "samples.jsonl").read_text()


def test_by_default_no_text_of_a_real_run_reaches_a_tracker(tiny_run, tiny_model, tmp_path, capsys):
    rows = [{"word": f"SECRET-{n}", "kind": f"SECRET-{n % 2}", "rule": "SECRET-rule"} for n in range(16)]
    data = {
        "data.path": str(write_jsonl(tmp_path / "rows.jsonl", rows)),
        "data.prompt": "SECRET-form {word}",
        "data.completion": "SECRET-is {kind}",
        "data.system": "SECRET-system {rule}",
        "model.template_kwargs": {"note": "SECRET-note"},
    }
    more = {"log.artifact": True, "eval.samples": 2, "eval.max_new_tokens": 4, "train.max_steps": 2}
    run = looptrain.train(tiny_run(ALL, LORA, data, more)).output_dir
    wandb.teardown()
    assert "SECRET" in capsys.readouterr().err and files_holding("SECRET", run / "final")
    staged = Path(os.environ["WANDB_DATA_DIR"])  # an artifact's files wait there
    for folder in run / "wandb", run / "tensorboard", run / "mlflow":
        assert files_holding("train.seed", folder) or list(folder.rglob("train.seed"))
        assert files_holding("SECRET", folder, staged) == []
    [adapter_config] = files_holding("base_model_name_or_path", staged)
    assert json.loads(adapter_config.read_text())["base_model_name_or_path"] == tiny_model().name


@pytest.mark.parametrize("key", [None, "0123456789" * 4])
def test_wandb_goes_offline_without_a_key_that_works(tmp_path, monkeypatch, capsys, refusing_server, key):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_BASE_URL", refusing_server)
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it prompted"))
    if key:
        monkeypatch.setenv("WANDB_API_KEY", key)
    reporter = open_reporter(tmp_path, **WANDB, **{"log.every": 4})
    for step in range(1, 7):
        reporter.step(step_line(step))
    reporter.close("finished")
    [folder] = offline_runs(tmp_path)
    assert f"wandb sync {folder}" in capsys.readouterr().err
    assert [row["step"] for row in leet("history", "--keys", "step", folder)["rows"]] == [4, 6]
    assert not files_holding("0123456789" * 4, tmp_path)


def test_failing_trackers_warn_once_and_the_run_goes_on(tmp_path, monkeypatch, capsys, refusing_server):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", refusing_server)
    (tmp_path / "tensorboard").write_text("a file where its folder should be")
    reporter = open_reporter(tmp_path, **ALL)
    monkeypatch.setattr(WandBTracker, "log", lambda *_: 1 / 0)
    for step in (1, 2, 3):
        reporter.step(step_line(step))
    reporter.close("finished")
    printed = capsys.readouterr().err
    assert [printed.count(f"{name} failed") for name in ALL["log.trackers"]] == [1, 1, 1]
    assert len(read_lines(tmp_path / "metrics.jsonl")) == 3


def test_a_tracker_that_failed_once_gets_the_later_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(wandb, "Table", lambda **_: 1 / 0)
    reporter = open_reporter(tmp_path, **WANDB)
    evaluate(reporter, 0, 1.0)
    reporter.step(step_line(1))
    reporter.close("finished")
    assert leet("summary", *offline_runs(tmp_path))["summary"]["train/loss"] == 1


def test_a_stop_is_quiet_when_the_launcher_has_ended_wandbs_process(tmp_path, capsys):
    others = set(psutil.Process().children())
    reporter = open_reporter(tmp_path, **WANDB)
    [service] = set(psutil.Process().children()) - others
    service.terminate()
    service.wait(30)
    capsys.readouterr()
    reporter.close("stopped")
    wandb.teardown()  # as at exit
    assert "warning" not in capsys.readouterr().err


def test_a_tracker_that_hangs_holds_up_neither_a_step_nor_a_stop(tmp_path, monkeypatch):
    reporter = open_reporter(tmp_path, **WANDB)
    released = threading.Event()
    monkeypatch.setattr(WandBTracker, "log", lambda *_: released.wait(30))
    started = time.monotonic()
    reporter.step(step_line(1))
    reporter.close("stopped")
    assert time.monotonic() - started < 4
    released.set()
    for thread in threading.enumerate():
        if thread.name == "wandb":
            thread.join()
    assert leet("summary", *offline_runs(tmp_path))["summary"]["status"] == "stopped"
