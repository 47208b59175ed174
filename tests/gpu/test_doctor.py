"""`looptrain doctor` on the card, in a process of its own."""

import json
import subprocess

import pytest

from looptrain.compat import PEFT_FOR_EXPERTS, lack
from tests.runs import ROOT

OPTIONAL = {"flash-attn package", "flash-linear-attention"}


@pytest.mark.slow
def test_doctor_passes(card):
    command = [*card.python, "-m", "looptrain", "doctor", "--json"]
    outcome = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr[-3000:]
    checks = {check["name"]: check for check in json.loads(outcome.stdout)["checks"]}
    assert checks["device"]["detail"].startswith("cuda") and card.precision in checks["device"]["detail"]
    skipped = {"collectives", "FSDP"}
    skipped |= {"compilation"} if card.simulated else set()
    skipped |= set() if card.is_ampere else {"bf16", "flash attention", "experts"}
    skipped |= {"experts"} if lack("", "peft", PEFT_FOR_EXPERTS) else set()
    assert {name for name, check in checks.items() if check["status"] != "passed"} - OPTIONAL == skipped
