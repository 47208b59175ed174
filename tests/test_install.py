"""A wheel and a git URL each give a package that trains from outside the checkout."""

import os
import subprocess
import sys

import pytest

from tests.runs import LORA, ROOT, summary, write_config


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_package_trains(origin, tiny_run, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if origin == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (source,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    subprocess.run([*pip, "install", "--no-deps", "--target", site, source], check=True)
    write_config(tiny_run(LORA, {"train.max_steps": 1}), tmp_path / "x.toml")
    script = "import looptrain.cli as cli; print(cli.__file__); exit(cli.main(['--config', 'x.toml']))"
    used = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, text=True
    )
    assert used.startswith(str(site))
    assert summary(tmp_path / "run")["status"] == "finished" and (tmp_path / "run/report.html").exists()
