"""A wheel and a git URL each give a package that works from outside the checkout."""

import os
import subprocess
import sys

import pytest

import looptrain
from tests.runs import LORA, ROOT, summary, write_config

pytestmark = pytest.mark.slow


def run_installed(source, folder, *words):
    """Install the package alone into `folder`, and run a command of it there."""
    site = folder / "site"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*install, "--target", site, source], check=True)
    script = "import looptrain.cli as cli; print(cli.__file__); exit(cli.main())"
    environment = os.environ | {"PYTHONPATH": str(site)}
    used = subprocess.check_output(
        [sys.executable, "-c", script, *words], cwd=folder, env=environment, text=True
    )
    assert used.startswith(str(site))


def test_a_wheel_trains(tiny_run, tmp_path):
    config = write_config(tiny_run(LORA, {"train.max_steps": 1}), tmp_path / "x.toml")
    run_installed(ROOT, tmp_path, "--config", config)  # pip builds a wheel, and installs that
    assert summary(tmp_path / "run")["status"] == "finished" and (tmp_path / "run/report.html").exists()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_an_install_from_git_writes_a_report(tiny_run, tmp_path):
    run = looptrain.train(tiny_run({"train.max_steps": 1})).output_dir
    run_installed(f"git+{ROOT.as_uri()}", tmp_path, "report", run, "--out", "page.html")
    assert (tmp_path / "page.html").exists()
