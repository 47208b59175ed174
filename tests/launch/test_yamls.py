"""Each launch file starts the processes that it says it does."""

import json
from contextlib import ExitStack

import pytest
import yaml

from tests import forks
from tests.launch.jobs import LAUNCH
from tests.runs import free_port

PROBE = """
import json, os, sys, tempfile
names = "RANK", "WORLD_SIZE", "ACCELERATE_USE_CPU"
with tempfile.NamedTemporaryFile("w", dir=sys.argv[1], suffix=".json", delete=False) as file:
    json.dump([os.environ.get(name) for name in names], file)
"""
PROCESSES = {"cpu": 1, "gpu": 1, "multi-cpu": 2, "multi-gpu": 4, "multi-node": 8}


@pytest.mark.parametrize("path", sorted(LAUNCH.glob("*.yaml")), ids=lambda path: path.stem)
def test_it_starts_its_processes(tmp_path, path):
    (tmp_path / "probe.py").write_text(PROBE)
    machines, port = yaml.safe_load(path.read_text())["num_machines"], free_port()
    with ExitStack() as stack:
        launchers = []
        for rank in range(machines):
            place = f"--machine_rank {rank} --main_process_ip 127.0.0.1 --main_process_port {port}".split()
            command = ["accelerate", "launch", "--config_file", path, *(place if machines > 1 else [])]
            launcher = forks.start([*command, "-m", "probe", tmp_path], tmp_path / f"log{rank}", cwd=tmp_path)
            launchers.append(stack.enter_context(launcher))
        assert [launcher.wait(timeout=180) for launcher in launchers] == [0] * machines
    seen = [json.loads(file.read_text()) for file in tmp_path.glob("*.json")]
    count = PROCESSES[path.stem]
    if count == 1:
        assert seen == [[None, None, str(path.stem == "cpu")]]
    else:
        assert sorted(each[:2] for each in seen) == [[str(rank), str(count)] for rank in range(count)]
