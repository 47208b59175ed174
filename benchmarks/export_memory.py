"""How the peak memory of `looptrain export` grows with the model: a random Llama at two depths."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMIT = 0.5  # of the growth in weights
# A child's `ru_maxrss` starts at its parent's size, so the export is started by a small process.
_PEAK_OF_CHILD = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def save_base(folder, layers, width):
    """Returns the bytes of its weights, which lie in one file, in bfloat16."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return (folder / "model.safetensors").stat().st_size


def train(base, run, method):
    """One step, in a process of its own."""
    rows = [{"prompt": f"What is {n} plus 2?", "completion": f"It is {n + 2}."} for n in range(6)]
    data, config = run.with_suffix(".jsonl"), run.with_suffix(".toml")
    data.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    settings = f"""
        {"" if method == "full" else "lora = {}"}
        model = {{ name = '{base}', quantization = '{"nf4" if method == "qlora" else "none"}' }}
        data = {{ path = '{data}', eval_size = 2 }}
        eval = {{ samples = 0 }}
        log = {{ trackers = [] }}
        [train]
        output_dir = '{run}'
        max_steps = 1
        warmup = 0
        global_batch_size = 2
        optimizer = "adafactor"
    """
    config.write_text(settings, encoding="utf-8")
    _run([sys.executable, "-m", "looptrain", "train", "--config", config])


def export(run, format):
    """The peak resident bytes of the export, mapped files included, and its seconds."""
    command = [sys.executable, "-m", "looptrain", "export", run, "--format", format]
    # llama-server would load the whole file for its check, so it is kept off the path.
    folders = os.environ["PATH"].split(os.pathsep)
    path = os.pathsep.join(folder for folder in folders if not Path(folder, "llama-server").exists())
    started = time.perf_counter()
    peak = int(_run([sys.executable, "-c", _PEAK_OF_CHILD, *command], PATH=path))
    return peak * (1 if sys.platform == "darwin" else 1024), time.perf_counter() - started


def _run(command, **variables):
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs=2, default=[4, 40], help="the defaults are 1.2 GB apart")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--method", choices=["lora", "qlora", "full"], default="lora")
    parser.add_argument("--formats", nargs="+", choices=["merged", "gguf"], default=["merged", "gguf"])
    args = parser.parse_args()

    weights, peaks = [], {format: [] for format in args.formats}
    for layers in args.layers:
        with tempfile.TemporaryDirectory() as scratch:
            base, run = Path(scratch, "base"), Path(scratch, "run")
            weights.append(save_base(base, layers, args.width))
            train(base, run, args.method)
            for format in args.formats:
                peak, seconds = export(run, format)
                peaks[format].append(peak)
                print(
                    f"{format}, {layers} layers, {weights[-1] / 1e9:.2f} GB of weights: "
                    f"peak {peak / 1e9:.2f} GB, {seconds:.0f} s",
                    flush=True,
                )
    added = weights[1] - weights[0]
    growth = {format: large - small for format, (small, large) in peaks.items()}
    for format, more in growth.items():
        print(f"{format}: {added / 1e9:.2f} GB more weights took {more / 1e9:.2f} GB more memory")
    return int(max(growth.values()) >= LIMIT * added)


if __name__ == "__main__":
    sys.exit(main())
