"""Fails unless each library is at its floor: a resolver goes higher without a word when it has to."""

import importlib.metadata
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = [
    line for name in ("gguf", "mlflow", "tensorboard") for line in project["optional-dependencies"][name]
]
wrong = []
for wanted in map(Requirement, project["dependencies"] + extras):
    if wanted.marker is None or wanted.marker.evaluate():
        (floor,) = (bound.version for bound in wanted.specifier if bound.operator == ">=")
        installed = Version(importlib.metadata.version(wanted.name)).public
        if Version(installed) != Version(floor):
            wrong.append(f"{wanted.name} is {installed}, and its floor is {floor}.")
sys.exit("\n".join(wrong) or 0)
