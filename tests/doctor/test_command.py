"""`looptrain doctor` as people run it."""

import json
import os
import subprocess
import sys

import pytest

from looptrain import cli
from looptrain.compat import PEFT_FOR_EXPERTS, missing_library
from looptrain.doctor import examine
from looptrain.kernels import loss
from looptrain.model.policy import Policy
from tests import faults, forks
from tests.runs import LORA, ROOT, launcher, write_config

NOT_ON_ONE_CPU = {
    "driver",
    "flash-attn package",
    "flash attention",
    "efficient attention",
    "CUDA graphs",
    "flash-linear-attention",
    "collectives",
    "FSDP",
}
OLD_PEFT = {"experts"} if missing_library("", "peft", PEFT_FOR_EXPERTS) else set()
ONLY_A_CPU = {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"}
WITHOUT_NETWORK = """
import os, sys
from looptrain import cli
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(9))
sys.exit(cli.main())
"""
# The checks that differ under a launcher. With --json, rank 1 alone breaks a sum and the loading of shards.
LAUNCHED = """
import os, sys
from accelerate import Accelerator
from looptrain import cli
from looptrain.doctor import examine
from looptrain.runs.checkpoints.load import Checkpoint
listed, reduce, load = examine._machine_checks, Accelerator.reduce, Checkpoint.load
wanted = ["collectives", "FSDP"]
if "--json" not in sys.argv:
    wanted += ["fp32", "out of memory"]
elif os.environ["RANK"] == "1":
    Accelerator.reduce = lambda self, tensor, how: reduce(self, tensor + tensor.ndim, how)
    Checkpoint.load = lambda self, model, optimizers: load(self, model)
examine._machine_checks = lambda *given: [each for each in listed(*given) if each[0] in wanted]
sys.exit(cli.main(["doctor", *sys.argv[1:]]))
"""


def by_name(output):
    checks = json.loads(output)["checks"]
    assert all(list(check) == ["name", "status", "detail"] and check["detail"] for check in checks)
    return {check["name"]: check for check in checks}


def with_status(checks, status):
    return {name for name, check in checks.items() if check["status"] == status}


def launch(folder, *options):
    (folder / "launched.py").write_text(LAUNCHED)
    return forks.run([*launcher(2), "launched.py", *options], cwd=folder, env=os.environ | ONLY_A_CPU)


@pytest.mark.slow
def test_this_machine_passes_without_a_network_and_nothing_is_left_behind(tmp_path):
    cache = {"HF_HOME": str(tmp_path / "hub"), "LOOPTRAIN_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-c", WITHOUT_NETWORK, "doctor", "--json"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | ONLY_A_CPU | cache
    outcome = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (outcome.returncode, outcome.stderr) == (0, ""), outcome.stdout
    checks = by_name(outcome.stdout)
    assert with_status(checks, "skipped") == NOT_ON_ONE_CPU | OLD_PEFT
    assert len(with_status(checks, "passed")) == 19 - len(OLD_PEFT)
    assert list(tmp_path.iterdir()) == []


def test_under_a_launcher_it_checks_the_collectives_and_fsdp(tmp_path):
    outcome = launch(tmp_path)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    lines = outcome.stdout.splitlines()
    assert "passed  collectives: all-reduce and all-gather over gloo, on 2 processes" in lines
    assert lines[-2].startswith("passed  FSDP: ") and lines[-1] == "5 passed, 0 failed, 3 skipped"
    assert len(lines) == 9


def test_a_fault_on_one_rank_fails_the_collectives_and_fsdp(tmp_path):
    outcome = launch(tmp_path, "--json")
    checks = by_name(outcome.stdout)
    assert outcome.returncode == 1 and with_status(checks, "failed") == {"collectives", "FSDP"}
    assert "wrong sum" in checks["collectives"]["detail"] and "differs" in checks["FSDP"]["detail"]


@pytest.fixture
def own_run(tiny_run, tmp_path, monkeypatch, capsys):
    """`own_run(changes)` is the exit code, and the checks that `--config` adds."""
    monkeypatch.setattr(examine, "_machine_checks", lambda *_: [])

    def doctor(*changes, config=None):
        file = write_config(config or tiny_run(LORA, *changes), tmp_path / "x.toml")
        code = cli.main(["doctor", "--config", str(file), "--json"])
        checks = by_name(capsys.readouterr().out)
        assert not (tmp_path / "run").exists()
        return code, {name.removeprefix("this run: "): check for name, check in checks.items() if ":" in name}

    return doctor


def test_a_runs_own_model_and_settings(own_run):
    code, checks = own_run({"model.quantization": "nf4", "train.optimizer": "adafactor"})
    assert code == 0 and with_status(checks, "passed") == {"start", "packing", "fast paths"}
    assert "llama loads in fp32 and takes a step of adafactor" in checks["start"]["detail"]


@pytest.mark.parametrize("case", ["dpo", "kto", "distill on policy", "grpo with kl"])
def test_a_step_of_the_runs_own_method(own_run, method_run, tmp_path, case):
    losses = []
    with faults.hooked(on_loss=lambda _, batch, loss: losses.append(loss)):
        code, _ = own_run(config=method_run(case, tmp_path / "run"))
    own = {"dpo": "rewards/margins", "kto": "rewards/chosen", "grpo with kl": "kl"}.get(case, "loss")
    assert code == 0 and own in losses[0].metrics


def test_rewards_that_are_all_equal_and_one_that_raises(own_run, method_run, tmp_path):
    for body, expected in ("[0] * len(completions)", 0), ("1 / 0", 1):
        file = tmp_path / f"reward_{expected}.py"
        file.write_text(f"def mine(completions, **_):\n    return {body}\n")
        code, checks = own_run(
            config=method_run("grpo", tmp_path / "run", {"method.rewards": [f"{file}:mine"]})
        )
        assert code == expected
    assert "raised ZeroDivisionError" in checks["start"]["detail"]


def test_a_run_that_cannot_start(own_run):
    code, checks = own_run({"lora.targets": ["nothing"]})
    assert code == 1 and with_status(checks, "failed") == {"start"}
    assert "lora.targets" in checks["start"]["detail"]


def test_a_model_that_cannot_take_the_tree_is_no_fault_machine_checks(own_run, tiny_model):
    code, checks = own_run({"model.name": str(tiny_model("bloom"))})
    assert code == 0 and checks["packing"]["detail"].startswith("this model trains padded")


def test_a_fast_path_that_is_wrong_on_this_model_alone(own_run, tiny_model, monkeypatch):
    monkeypatch.setattr(Policy, "_measure_transform", lambda self: loss.LogitTransform(272))
    code, checks = own_run({"model.name": str(tiny_model("granite"))})
    assert code == 1 and checks["fast paths"]["detail"].startswith("chunked loss is off")


def test_compilation_that_fails_on_this_model(own_run, monkeypatch):
    monkeypatch.setattr("looptrain.kernels.compilation._compile", lambda _: 1 / 0)
    code, checks = own_run({"train.compile": True})
    assert code == 1 and with_status(checks, "failed") == {"compilation"}


def test_a_tree_that_is_wrong_on_a_model_that_should_take_it(own_run, monkeypatch):
    monkeypatch.setattr("looptrain.kernels.attention.tree_attention.plan", lambda *_: 1 / 0)
    code, checks = own_run()
    assert code == 1 and with_status(checks, "failed") == {"packing"}
