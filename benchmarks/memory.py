"""Three costs: the loss's memory, a save's time, and each rank's memory under FSDP beside DDP."""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import psutil
import torch

import looptrain
from looptrain.config.fields import seconds
from looptrain.config.schema import CheckpointConfig
from looptrain.kernels.loss import LogitTransform, chunked_loss, cross_entropy_task
from looptrain.runtime.device import choose, detect

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAVES = 5
QLORA = {"lora.rank": 16, "model.quantization": "nf4"}


class Peak(threading.Thread):
    """The most memory that this process has had to itself: mapped files, which ranks share, do not count."""

    def __init__(self):
        super().__init__(daemon=True)
        self.most = self.first = self.now()
        self.start()

    @staticmethod
    def now():
        if torch.cuda.is_available():
            return torch.cuda.max_memory_allocated()
        usage = psutil.Process().memory_info()
        return usage.rss - usage.shared

    def run(self):
        while True:
            self.most = max(self.most, self.now())
            time.sleep(0.005)


def loss(trained_head):
    targets, vocabulary, width = 8192, 150_000, 896
    placement = choose(detect())  # where a CPU lacks bf16, emulating it would take hours
    device, dtype = placement.device.value, torch.float32 if trained_head else placement.dtype
    head = torch.nn.Linear(width, vocabulary, bias=False, dtype=dtype, device=device).requires_grad_(
        trained_head
    )
    hidden = torch.randn(targets, width, dtype=dtype, device=device, requires_grad=True)
    ids, weights = torch.randint(vocabulary, (targets,), device=device), torch.ones(targets, device=device)
    peak = Peak()
    with torch.autocast(device, placement.dtype, enabled=placement.dtype != torch.float32):
        total, *_ = chunked_loss(hidden, cross_entropy_task(head, LogitTransform(vocabulary), ids), weights)
    total.backward()
    beyond = peak.most - peak.first - (head.weight.grad.nbytes if trained_head else 0)
    whole = 4 * targets * vocabulary
    print(
        f"loss in {placement.precision.value}, {'trained' if trained_head else 'frozen'} head: "
        f"{beyond / 1e9:.2f} GB; all logits in fp32 are {whole / 1e9:.1f} GB"
    )


def bytes_held(dtype):
    """The memory of all live tensors of this type."""
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    storages = (each.untyped_storage() for each in tensors if each.dtype == dtype)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def plain_write_seconds(folder, size):
    """What the disk alone takes: to write as many bytes, flush them, and delete them as a save does."""
    block, started = os.urandom(2**22), time.perf_counter()
    with tempfile.TemporaryFile(dir=folder) as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
        file.flush()
        os.fsync(file.fileno())
    return time.perf_counter() - started


def time_saves(run):
    """Saves as they are in a long run, where each deletes an old one, in turns with plain writes."""
    waited, durable, plain = [], [], []
    for _ in range(run.config.checkpoint.keep + SAVES):
        run.state.step += 1
        run.processes.barrier()
        started = time.perf_counter()
        run.save(wait=False)
        run.processes.barrier()
        waited.append(time.perf_counter() - started)
        run.checkpoints.wait_until_durable()
        durable.append(time.perf_counter() - started)
        if run.processes.is_main:
            size = sum(file.stat().st_size for file in run.checkpoints.path(run.state.step).iterdir())
            plain.append(plain_write_seconds(run.checkpoints.folder, size))
    if not run.processes.is_main:
        return {}
    waited, durable, plain = (times[-SAVES:] for times in (waited, durable, plain))
    return {
        "checkpoint GB": round(size / 1e9, 2),
        "training waits": f"{median(waited):.2f} s ({min(waited):.2f} to {max(waited):.2f})",
        "of training time": f"{median(waited) / seconds(CheckpointConfig().every):.2%}",
        "durable after": f"{median(durable):.2f} s",
        "against a plain write": round(median(durable) / median(plain), 2),
    }


def train(overrides):
    """One rank of a short run: its memory after loading and at its peak, and the time of a save."""
    from looptrain import api, loop
    from looptrain.runs.stored import StoredRun
    from looptrain.training import start as building

    folder = StoredRun(Path(overrides["train.output_dir"]))
    peak, figures = Peak(), {"rank": int(os.environ.get("RANK", "0"))}
    assemble, run_loop = building.assemble, loop.train

    def assembled(*arguments):
        result = assemble(*arguments)
        figures["loading GB"] = round(peak.most / 1e9, 2)
        return result

    def trained(run):
        run_loop(run)
        figures["training GB"] = round(peak.most / 1e9, 2)
        if shards := run.policy.shards:
            figures["share of the frozen layers"] = round(bytes_held(torch.uint8) / shards.whole_bytes, 3)
        if run.processes.world_size == 1:
            figures["estimated GB"] = round(
                json.loads(folder.preflight_file.read_text(encoding="utf-8"))["memory"]["needed_bytes"] / 1e9,
                2,
            )
            figures["logged peak GB"] = round(api.read_lines(folder.metrics)[-1]["memory/peak_gb"], 2)
        print(json.dumps(figures | time_saves(run)), flush=True)

    building.assemble, loop.train = assembled, trained
    looptrain.train(looptrain.build_config({}, overrides))


# Processes, settings and environment. FSDP on a CPU gives freed memory back, so DDP is shown doing that too.
RUNS = {
    "lora": (1, {"lora.rank": 16}, {}),
    "full": (1, {}, {}),
    "ddp": (2, {}, {}),
    "ddp-lean": (2, {}, {"MALLOC_MMAP_THRESHOLD_": str(2**20)}),
    "fsdp": (2, {"train.sharding": "fsdp"}, {}),
    "qlora-ddp": (2, QLORA, {"MALLOC_MMAP_THRESHOLD_": str(2**20)}),
    "qlora-fsdp": (2, QLORA | {"train.sharding": "fsdp"}, {}),
}


def launch(name, data):
    processes, changes, environment = RUNS[name]
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    with tempfile.TemporaryDirectory() as folder:
        overrides = changes | {
            "model.name": SMOL,
            "data.path": str(data / "gsm8k_train.jsonl"),
            "data.limit": 64,
            "data.eval_size": 0,
            "train.output_dir": folder,
            "train.max_steps": 2,
            "train.global_batch_size": 4,
            "log.trackers": [],
        }
        command = [sys.executable, *torchrun * (processes > 1), __file__, "train", json.dumps(overrides)]
        outcome = subprocess.run(command, env=os.environ | environment, stderr=subprocess.PIPE, text=True)
    if outcome.returncode:
        sys.exit(outcome.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data files")
    parser.add_argument("--only", nargs="+", choices=["loss", *RUNS], default=["loss", *RUNS])
    arguments = parser.parse_args()
    for name in arguments.only:
        print(name, flush=True)
        if name in RUNS:
            launch(name, arguments.data)
        else:
            for head in "frozen", "trained":
                subprocess.run([sys.executable, __file__, "loss", head], check=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["loss", head]:
            loss(head == "trained")
        case ["train", overrides]:
            train(json.loads(overrides))
        case _:
            main()
