"""looptrain beside TRL on images: LoRA on SmolVLM's decoder, with a frozen tower and the same image tokens.

Each contender has a process of its own, and they run in turns of a few seconds. The clock runs from the end
of the imports to the end of the last step, so it covers reading the data, loading, probing and encoding.
TRL encodes every row's image anew, so all of its steps cost about the same, and only its first are run.
"""

import argparse
import csv
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout, whatever is installed

import psutil
import torch

import looptrain
from benchmarks import machine
from benchmarks.results import header, line, show
from looptrain.runtime.device import choose, detect
from looptrain.runtime.torch_settings import tune_cpu

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
BATCH, RANK, ALPHA, RATE = 16, 16, 32, 2e-4
EPOCHS = {"vqa_rad": 1, "grocery": 3}
TRIAL_ROWS = (2, 4, 8)  # the sizes of micro-batch that TRL tries
TURN_SECONDS = 5


def rows_of(name, data):
    if name == "vqa_rad":
        rows = map(json.loads, (data / name / "rows.jsonl").read_text(encoding="utf-8").splitlines())
        found = [(row["image"], row["question"], str(row["answer"])) for row in rows]
    else:
        rows = csv.DictReader((data / name / "train.csv").read_text(encoding="utf-8").splitlines())
        found = [(row["image"], "Which product is this?", row["product"]) for row in rows]
    return [{"image": str(data / name / file), "prompt": q, "completion": a} for file, q, a in found]


def train_looptrain(job, step_ends):
    def note(metrics):
        step_ends.append(time.time())

    settings = {"model.name": job["model"], "lora.rank": RANK, "lora.alpha": ALPHA, "data.eval_size": 0}
    settings |= {"train.epochs": job["epochs"], "train.global_batch_size": BATCH, "train.callbacks": [note]}
    settings |= {"train.learning_rate": RATE, "train.output_dir": "run", "log.trackers": []}
    result = looptrain.train(looptrain.build_config({}, settings, data=job["rows"]))
    return sum(each["train/tokens"] for each in result.metrics) / (len(job["rows"]) * job["epochs"])


def train_trl(job, step_ends):
    import datasets
    import peft
    import transformers
    import trl

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            step_ends.append(time.time())

    placement = choose(detect())
    if placement.device.value == "cpu":
        tune_cpu()  # the allocator settings that looptrain gives itself
    # One tile for an image, as looptrain chooses for pictures this small. The default would make 17.
    processor = transformers.AutoProcessor.from_pretrained(job["model"], do_image_splitting=False)
    processor.image_processor.size = processor.image_processor.max_image_size
    rows = [
        {
            "image": row["image"],
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "completion": [{"role": "assistant", "content": row["completion"]}],
        }
        for row in job["rows"]
    ]
    arguments = trl.SFTConfig(
        output_dir="run",
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=job["batch"] // job["micro_batch"],
        max_steps=job["steps"],
        learning_rate=RATE,
        bf16=placement.precision.value == "bf16",
        fp16=placement.precision.value == "fp16",
        use_cpu=placement.device.value == "cpu",
        gradient_checkpointing=False,
        max_length=None,
        logging_strategy="no",
        save_strategy="no",
        report_to=[],
    )
    decoder = r".*text_model\..*_proj"
    trainer = trl.SFTTrainer(
        transformers.AutoModelForImageTextToText.from_pretrained(job["model"], dtype=placement.dtype),
        arguments,
        train_dataset=datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()),
        processing_class=processor,
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=decoder),
        callbacks=[Timing()],
    )
    trainer.train()
    return trainer._total_train_tokens / (job["steps"] * job["batch"])


def contend():
    """A contender's process. It finds its job in its working directory, and leaves its figures there."""
    job, step_ends = json.loads(Path("job.json").read_text(encoding="utf-8")), []
    if job["name"] == "trl":
        from trl import SFTTrainer  # noqa: F401 - so that the import is not timed
    else:
        import looptrain.api  # noqa: F401
    started = time.time()
    tokens = (train_trl if job["name"] == "trl" else train_looptrain)(job, step_ends)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak
    figures = {"started": started, "step_ends": step_ends, "peak_bytes": peak, "tokens_per_row": tokens}
    Path("figures.json").write_text(json.dumps(figures), encoding="utf-8")


class Contender:
    """A process that runs only in its turns. It has a cache of its own, so no image is encoded beforehand."""

    def __init__(self, job, root):
        self.folder, self.turns = Path(tempfile.mkdtemp(dir=root)), []
        (self.folder / "job.json").write_text(json.dumps(job), encoding="utf-8")
        environment = os.environ | {"LOOPTRAIN_CACHE": str(self.folder / "cache")}
        with (self.folder / "log").open("wb") as log:
            command = [sys.executable, Path(__file__).resolve(), "--contend"]
            self.process = psutil.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)
        self.process.suspend()

    def take_turn(self):
        began = time.time()
        self.process.resume()
        with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            self.process.wait(TURN_SECONDS)
        with suppress(psutil.NoSuchProcess):
            self.process.suspend()
        self.turns.append((began, time.time()))

    def figures(self):
        """With `seconds`: how long it had run at the end of each step."""
        if not (file := self.folder / "figures.json").exists():
            raise SystemExit((self.folder / "log").read_text(encoding="utf-8", errors="replace")[-3000:])
        found = json.loads(file.read_text(encoding="utf-8"))

        def own_seconds(end):
            return sum(max(0, min(stop, end) - max(start, found["started"])) for start, stop in self.turns)

        return found | {"seconds": list(map(own_seconds, found["step_ends"]))}


def in_turns(jobs, root):
    contenders = [Contender(job, root) for job in jobs]
    try:
        while running := [each for each in contenders if each.process.is_running()]:
            for contender in running:
                contender.take_turn()
    finally:
        for contender in contenders:
            with suppress(psutil.NoSuchProcess):
                contender.process.kill()
    return [each.figures() for each in contenders]


def seconds_per_step(figures):
    """Without the first step, which also loads the model."""
    first, *_, last = figures["seconds"]
    return (last - first) / (len(figures["seconds"]) - 1)


def best_micro_batch(job, root):
    trial = job | {"name": "trl", "batch": max(TRIAL_ROWS), "steps": 2}
    found = in_turns([trial | {"micro_batch": rows} for rows in TRIAL_ROWS], root)
    seconds = {}
    for rows, each in zip(TRIAL_ROWS, found, strict=True):
        seconds[rows] = seconds_per_step(each) / trial["batch"]
        peak = each["peak_bytes"] / 1e9
        show(f"- TRL in micro-batches of {rows}: {seconds[rows]:.2f} s a row, {peak:.2f} GB")
    return min(seconds, key=seconds.get)


def race(job, options, root):
    rows = len(job["rows"]) * job["epochs"]
    steps = min(options.peer_steps, math.floor(rows / BATCH))
    peer = job | {"name": "trl", "batch": BATCH, "micro_batch": options.micro_batch, "steps": steps}
    ours, theirs = in_turns([job | {"name": "looptrain"}, peer], root)
    their_seconds = theirs["seconds"][-1] + (rows / BATCH - steps) * seconds_per_step(theirs)
    cells = [
        f"{seconds:,.0f} s, {each['peak_bytes'] / 1e9:.2f} GB, {each['tokens_per_row']:.0f} tokens a row"
        for each, seconds in ((ours, ours["seconds"][-1]), (theirs, their_seconds))
    ]
    return [*cells, f"{their_seconds / ours['seconds'][-1]:.2f}×"]


def memory_of_a_tenth(job, root):
    """looptrain's peak memory on a tenth of the images."""
    images = list(dict.fromkeys(row["image"] for row in job["rows"]))
    few = images[: len(images) // 10]
    [found] = in_turns(
        [job | {"name": "looptrain", "rows": [r for r in job["rows"] if r["image"] in few]}], root
    )
    return f"- On {len(few)} of vqa_rad's images, looptrain takes {found['peak_bytes'] / 1e9:.2f} GB."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder that holds vqa_rad/ and grocery/")
    add("--only", nargs="+", choices=EPOCHS, default=list(EPOCHS), help="the workloads")
    add("--model", default=MODEL, help="another model of SmolVLM's architecture")
    add("--rows", type=int, help="use only the first rows")
    add("--peer-steps", type=int, default=5, help="the steps of TRL that are run (default: 5; at least 2)")
    add("--micro-batch", type=int, help="TRL's rows in a micro-batch (default: the fastest of a few)")
    options = parser.parse_args()
    placement = choose(detect())
    show(machine.describe(placement, *machine.matrix_peak(placement, [(1024, 768, 3072)])))
    jobs = {
        name: {
            "model": options.model,
            "rows": rows_of(name, options.data.resolve())[: options.rows],
            "epochs": EPOCHS[name],
        }
        for name in options.only
    }
    with tempfile.TemporaryDirectory() as root:
        options.micro_batch = options.micro_batch or best_micro_batch(jobs[options.only[0]], root)
        show(header(["Workload", "looptrain", "TRL", "Speed-up"]))
        for name, job in jobs.items():
            show(line([name, *race(job, options, root)]))
        if "vqa_rad" in jobs and not options.rows:
            show(memory_of_a_tenth(jobs["vqa_rad"], root))


if __name__ == "__main__":
    contend() if sys.argv[1:] == ["--contend"] else main()
