"""The tests that need a GPU, on each simulated card, in a process each since a card cannot be removed.

To see them one by one, run `pytest --simulate h100 tests/gpu`.
"""

import os
import subprocess
import sys

import pytest

from tests.runs import ROOT

CARD_TESTS = "tests/gpu", "tests/simulated_gpu", "tests/test_recipes.py"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["h100", "t4"])
def test_the_gpu_tests_pass(name, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += ["--basetemp", tmp_path, "--simulate", name, *CARD_TESTS]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
