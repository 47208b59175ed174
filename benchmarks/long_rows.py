"""The device memory of whole runs on long rows, and `plan`'s estimate of it.

    python -m tests.simulated_gpu --report /dev/null -m benchmarks.long_rows    # on the simulated H100
    python -m benchmarks.long_rows --scale 8                                    # on a real GPU

A run has its probes, trials and evaluations, and one step. The models are narrow, with random weights.
"""

import argparse
import contextlib
import gc
import io
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

import looptrain
from benchmarks.synthetic import ModelShape, RowShape, make_rows, save_model
from looptrain.model.base import find_base
from looptrain.training.tuning.footprint import Footprint
from looptrain.training.tuning.machine import Machine
from looptrain.training.tuning.savings import Savings
from tests.tiny import write_jsonl

# The proportions of Llama 3 8B, Qwen2.5 7B and Qwen3 4B, apart from the vocabulary and the layers.
SHAPES = {
    "Llama": ModelShape(128, 448, 6, 4, 1, 1024),
    "Qwen2.5": ModelShape(112, 592, 4, 7, 1, 1024, family="qwen2"),
    "Qwen3": ModelShape(80, 304, 5, 4, 1, 1024, True, "qwen3", {"head_dim": 32}),
}
TUNINGS = {"full": {}, "LoRA": {"lora.rank": 2}, "QLoRA": {"lora.rank": 2, "model.quantization": "nf4"}}
WAYS = {
    "none": Savings(),
    "checkpointing": Savings(gradient_checkpointing=True),
    "tiling": Savings(gradient_checkpointing=True, tiling=True),
    "offload": Savings(gradient_checkpointing=True, tiling=True, offload=True),
}
LENGTHS = {"none": 2048, "tiling": 3072, "offload": 4096}  # as `plan` lists them: longer rows save more


def scaled(shape, scale):
    """Wider by this factor, with heads of the same width."""
    widths = {name: getattr(shape, name) * scale for name in ("width", "inner", "heads", "key_heads")}
    return replace(shape, **widths, positions=2**20)


def peak_and_estimate(model, shape, settings, savings, length):
    """The peak bytes of a run whose two rows have this length, and the estimate without its allowance."""
    with tempfile.TemporaryDirectory() as folder:
        rows = make_rows(RowShape(0, (0, 0), (length, 0)), 2, shape.vocabulary)
        run = {
            "model.name": str(model),
            "data.path": str(write_jsonl(Path(folder, "rows.jsonl"), rows)),
            "data.eval_size": 1,
            "train.output_dir": str(Path(folder, "run")),
            "train.global_batch_size": 1,
            "eval.max_new_tokens": 2,
            "log.trackers": [],
        }
        config = looptrain.build_config({}, run | settings | savings.as_settings())
        gc.collect()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            result = looptrain.train(config)
        assert not result.summary["fallbacks"], result.summary["fallbacks"]
        footprint = Footprint(config, find_base(config.model), Machine("cuda", torch.bfloat16, 0, 0))
        return torch.cuda.max_memory_allocated() - before, footprint.tensor_bytes(length, savings)


def per_token(folder, scale):
    """What one more token takes for each unit of width, between two lengths."""
    shape = scaled(replace(SHAPES["Llama"], layers=32), scale)
    save_model(shape, folder / "deep", "cpu")
    short, long = 2048 * scale, 4096 * scale
    print("| LoRA on 32 layers | Bytes for a token and a unit of width |\n| --- | --- |")
    for name in "checkpointing", "tiling", "offload":
        arguments = folder / "deep", shape, TUNINGS["LoRA"], WAYS[name]
        first, second = (peak_and_estimate(*arguments, length)[0] for length in (short, long))
        print(f"| {name} | {(second - first) / (long - short) / shape.width:.1f} |", flush=True)


def against_plan(folder, scale):
    columns = (f"{length * scale:,} tokens, {way}" for way, length in LENGTHS.items())
    print(f"\n| Estimate over peak | {' | '.join(columns)} |")
    print("| --- " * (1 + len(LENGTHS)) + "|")
    for family, small in SHAPES.items():
        save_model(shape := scaled(small, scale), folder / family, "cpu")
        for tuning, settings in TUNINGS.items():
            arguments = folder / family, shape, settings
            found = [peak_and_estimate(*arguments, WAYS[way], n * scale) for way, n in LENGTHS.items()]
            ratios = " | ".join(f"{estimate / peak:.3f}" for peak, estimate in found)
            print(f"| {family}, {tuning} | {ratios} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the models' widths and the lengths")
    parser.add_argument("--only", choices=["tokens", "plan"])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU, or the simulated one")
    print(f"On the {torch.cuda.get_device_name()}\n")
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "plan":
            per_token(Path(folder), options.scale)
        if options.only != "tokens":
            against_plan(Path(folder), options.scale)


if __name__ == "__main__":
    main()
