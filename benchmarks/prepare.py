"""Time the preparation of synthetic chats, beside TRL's.

    python benchmarks/prepare.py --rows 100000 --large-rows 1000000

Each measurement runs in a process of its own, with an empty cache unless it is a second start. The clock
starts after the imports and covers loading the tokenizer, reading, tokenizing and writing the cache.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = 50_000


def write_chats(path, count):
    """Chats of one to three exchanges, a third of them with a system message.

    Words are drawn by Zipf's law, as in real text, since looptrain tokenizes each distinct word only once.
    """
    from tokenizers import Tokenizer

    draw, tokenizer = random.Random(0), Tokenizer.from_pretrained(MODEL)
    pieces = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    words = [text[1:] for text in pieces if re.fullmatch(" [a-z]+", text)]
    endings = [text for text in pieces if re.fullmatch("[a-z]{1,4}", text)]
    words += [draw.choice(words) + draw.choice(endings) for _ in range(WORDS - len(words))]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    sentences = [
        " ".join(draw.choices(words, cum_weights=weights, k=draw.randint(6, 16))).capitalize() + "."
        for _ in range(200_000)
    ]

    def message(role, most):
        return {"role": role, "content": " ".join(draw.choices(sentences, k=draw.randint(1, most)))}

    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            messages = [message("system", 2)] * (number % 3 == 0)
            for _ in range(draw.randint(1, 3)):
                messages += [message("user", 3), message("assistant", 8)]
            file.write(json.dumps({"messages": messages}) + "\n")


def with_looptrain(model, path, template="auto"):
    # Imports are not timed, and looptrain would import this one only as it loads the tokenizer.
    from transformers import AutoTokenizer  # noqa: F401

    from looptrain.config.load import build_config
    from looptrain.data.prepare import prepare_data

    def prepare():
        tables = {"model": {"name": model, "chat_template": template}, "data": {"path": path, "eval_size": 0}}
        config = build_config(tables)
        return prepare_data(config, model, None).report.tokens

    return prepare


def with_trl(model, path, processes=None):
    import datasets
    import pyarrow.compute
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    weights = AutoModelForCausalLM.from_pretrained(model)  # the trainer needs them; they are not timed

    def prepare():
        rows = datasets.load_dataset("json", data_files=path, split="train")
        settings = SFTConfig(
            output_dir=os.environ["HF_DATASETS_CACHE"],
            assistant_only_loss=True,
            max_length=2048,
            dataset_num_proc=processes,
            use_cpu=True,
            report_to=[],
        )
        tokenizer = AutoTokenizer.from_pretrained(model)
        trainer = SFTTrainer(weights, settings, train_dataset=rows, processing_class=tokenizer)
        return pyarrow.compute.sum(
            pyarrow.compute.list_value_length(trainer.train_dataset.data["input_ids"])
        ).as_py()

    return prepare


def with_init(model, path):
    from looptrain.cli import main

    return lambda: main(["init", path, "--model", model, "--out", f"{path}.toml"]) and sys.exit(1)


TOOLS = {
    "looptrain": with_looptrain,
    "TRL": with_trl,
    "TRL on all cores": lambda model, path: with_trl(model, path, os.cpu_count()),
}


# For benchmarks/prepare_scaling.py
OTHER_WORK = {
    "init": with_init,
    "with its template": lambda model, path: with_looptrain(model, path, f"{path}.jinja"),
}


class Figures(NamedTuple):
    tokens: int
    seconds: float
    cpu_seconds: float
    seconds_with_imports: float
    peak_gigabytes: float  # of the process and all that it starts


def work(tool, model, path, result):
    prepare = (TOOLS | OTHER_WORK)[tool](model, path)
    start, before = time.perf_counter(), sum(os.times()[:4])
    tokens = prepare()
    figures = [tokens, time.perf_counter() - start, sum(os.times()[:4]) - before]
    Path(result).write_text(json.dumps(figures), encoding="utf-8")


def measure(tool, model, path, cache):
    result, log = path.with_suffix(".result"), path.with_suffix(".log")
    environment = os.environ | {"LOOPTRAIN_CACHE": str(cache), "HF_DATASETS_CACHE": str(cache)}
    command = [sys.executable, __file__, "--work", tool, model, str(path), str(result)]
    start, peak = time.perf_counter(), 0
    with log.open("wb") as output:
        child = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
        while child.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [child, *child.children(recursive=True)]))
            time.sleep(0.1)
    if child.returncode:
        sys.exit(f"{tool} failed:\n{log.read_text(encoding='utf-8')[-3000:]}")
    return Figures(*json.loads(result.read_text(encoding="utf-8")), time.perf_counter() - start, peak / 1e9)


def print_row(label, count, figures):
    times = " | ".join(f"{figure:.1f}" for figure in figures[1:4])
    print(
        f"| {label} | {count:,} | {figures.tokens:,} | {times} | {figures.peak_gigabytes:.2f} |", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, default=100_000, help="for every tool")
    parser.add_argument(
        "--large-rows", type=int, default=1_000_000, help="for looptrain alone; 0 leaves it out"
    )
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--work", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        return work(*args.work)
    print(
        "| Tool | Chats | Tokens | Seconds | CPU seconds | Seconds with imports | Peak GB |\n"
        + "| --- " * 7
        + "|"
    )
    for count, tools in ((args.rows, args.tools), (args.large_rows, ["looptrain"] * bool(args.large_rows))):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"{count}.jsonl"
            write_chats(path, count)
            for index, tool in enumerate(tools):
                cache = Path(folder) / f"cache-{index}"
                print_row(tool, count, measure(tool, args.model, path, cache))
                if tool == "looptrain":
                    print_row("looptrain, second start", count, measure(tool, args.model, path, cache))


if __name__ == "__main__":
    main()
