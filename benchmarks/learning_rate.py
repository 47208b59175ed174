"""`learning_rate = "auto"` beside a grid of five rates, on three real tasks.

    python -m benchmarks.learning_rate DATA_FOLDER OUT_FOLDER

It prints each run's held-out loss, and the share of the best rate's gain that the automatic rate gets.
Runs that have finished in OUT_FOLDER are not repeated.
"""

import argparse
from pathlib import Path

import looptrain

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRID = ["1e-4", "3e-4", "1e-3", "3e-3", "1e-2"]
TASKS = {
    "faq": {"path": "faq_covid.csv", "max_length": 160, "eval_size": 40},
    "categories": {
        "path": "dolly_categories.json",
        "prompt": "Which kind of task is this?\n{instruction}",
        "completion": "{category}",
        "max_length": 160,
        "too_long": "drop",
        "eval_size": 200,
    },
    "gsm8k": {"path": "gsm8k_train.jsonl", "max_length": 256, "eval_size": 40},
}


def train(task, rate, data, out):
    tables = {
        "model": {"name": MODEL},
        "lora": {},
        "data": TASKS[task] | {"path": str(data / TASKS[task]["path"])},
        "train": {
            "output_dir": str(out / f"{task}-{rate}"),
            "max_steps": 100,
            "global_batch_size": 4,
            "learning_rate": rate if rate == "auto" else float(rate),
            "compile": False,
        },
        "eval": {"samples": 0, "every": 100},
        "log": {"trackers": []},
    }
    return looptrain.train(looptrain.build_config(tables)).summary


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--rates", nargs="+", default=[*GRID, "auto"])
    args = parser.parse_args()
    print(f"| Task | Base | {' | '.join(args.rates)} | Chosen | Share of the best gain |")
    for task in args.tasks:
        summaries = {rate: train(task, rate, args.data, args.out) for rate in args.rates}
        base = summaries[args.rates[0]]["first_eval"]["eval/loss"]
        losses = {rate: summary["last_eval"]["eval/loss"] for rate, summary in summaries.items()}
        cells = [task, *(f"{loss:.3f}" for loss in (base, *losses.values()))]
        if "auto" in losses and len(losses) > 1:
            best = min(loss for rate, loss in losses.items() if rate != "auto")
            chosen = summaries["auto"]["choices"]["learning_rate"]["value"]
            cells += [f"{chosen:g}", f"{(base - losses['auto']) / (base - best):.0%}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
