"""Kill a run at random moments, through the real launcher, and compare it with one that was left alone.

The model is tiny and saves at every step, so that kills often land in the middle of a save.
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests import forks
from tests.runs import curve, history, launcher, same_weights, settings, write_config
from tests.tiny import save_model, sums, write_jsonl

STEPS_FOR_EACH_KILL = 12
EARLY_SHARE = 0.15  # of the kills come while the run is starting


def soak(root, processes, kills, seed, sharding="none"):
    """Returns how many kills landed in the middle of a save. Raises where the two runs differ."""
    draw = random.Random(seed)
    model = save_model(root / "model", attention_dropout=0.1)
    data = write_jsonl(root / "rows.jsonl", sums(23))
    changes = {
        "lora.rank": 4,
        "lora.dropout": 0.1,
        "train.max_steps": STEPS_FOR_EACH_KILL * (kills + 1),
        "train.sharding": sharding,
        "checkpoint.every": 1,
        "eval.every": 7,
    }

    def start(name):
        config = write_config(settings(model, data, root / name, changes), root / f"{name}.toml")
        return forks.start([*launcher(processes), "-m", "looptrain", "--config", config], root / "log")

    def finish(name):
        assert start(name).wait(timeout=900) == 0, (root / "log").read_text(encoding="utf-8")

    finish("unbroken")
    folder, in_a_save, start_up = root / "killed", 0, None
    for _ in range(kills):
        goal = len(curve(folder)) + draw.randint(1, STEPS_FOR_EACH_KILL // 2)
        early = start_up * draw.uniform(0.5, 1) if start_up and draw.random() < EARLY_SHARE else 300
        process, started = start("killed"), time.monotonic()
        while len(curve(folder)) < goal and time.monotonic() - started < early:
            assert process.poll() is None, (root / "log").read_text(encoding="utf-8")
            time.sleep(0.02)
        start_up = start_up or time.monotonic() - started
        time.sleep(draw.uniform(0, 0.05))
        forks.kill(process)
        in_a_save += any(folder.glob("checkpoints/.*"))
    finish("killed")
    assert history(folder) == history(root / "unbroken"), "the loss histories differ"
    assert same_weights(folder, root / "unbroken"), "the weights differ"
    assert not list(folder.glob("checkpoints/damaged-*")), "a kill damaged a checkpoint"
    return in_a_save


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--sharding", choices=["none", "fsdp"], default="none")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for count in arguments.processes:
        with tempfile.TemporaryDirectory() as temporary:
            in_a_save = soak(Path(temporary), count, arguments.kills, arguments.seed, arguments.sharding)
        print(
            f"{count} process(es): {arguments.kills} kills, {in_a_save} inside a save; "
            "weights and history are bit-identical",
            flush=True,
        )
