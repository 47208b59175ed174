"""What class probabilities and a JSON schema cost, through `predict`.

    python -m benchmarks.tasks

Classes: 77 synthetic labels, beside PEFT scoring each label in batches. PEFT has its adapter merged, runs its
head on the labels alone, and gets the fastest of several batch sizes. A schema: `predict` with and without
it, on a model that was trained to write the JSON. Each time is the median of rounds that are taken in turns,
with the models loaded. looptrain is then timed on ten times the rows.
"""

import argparse
import json
import random
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import looptrain
from benchmarks.machine import cpu_name

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["card", "transfer", "top_up", "cash_withdrawal", "refund", "direct_debit", "exchange"]
PROBLEMS = ["pending", "failed", "declined", "fee_charged", "not_recognised", "limit", "reverted", "timing"]
PROBLEMS += ["wrong_amount", "cancel", "not_showing_up"]
LABELS = ["_".join(pair) for pair in product(TOPICS, PROBLEMS)]
ITEMS = ["lamp", "desk", "kettle", "monitor", "chair", "blanket", "notebook", "keyboard", "mug", "rug"]


def tickets(count):
    draw = random.Random(count)
    labels = [LABELS[at % len(LABELS)] for at in range(count)]
    texts = [f"{draw.randrange(9999)} euros: my {each.replace('_', ' ')}, what can I do?" for each in labels]
    return [{"prompt": text, "completion": label} for text, label in zip(texts, labels, strict=True)]


def orders(count):
    draw = random.Random(count)
    rows = [
        {"id": draw.randrange(9999), "item": draw.choice(ITEMS), "qty": draw.randint(2, 40)}
        for _ in range(count)
    ]
    return [row | {"prompt": "Order {id}: please send {qty} x {item}.".format(**row)} for row in rows]


def trained(model, folder, rows, steps, **data):
    tables = {
        "model": {"name": model},
        "lora": {},
        "data": {"eval_size": 0, **data},
        "train": {
            "output_dir": str(folder),
            "max_steps": steps,
            "global_batch_size": 4,
            "learning_rate": 1e-3,
            "precision": "fp32",
        },
        "log": {"trackers": []},
    }
    return looptrain.train(looptrain.build_config(tables, data=rows)).output_dir


@torch.inference_mode()
def with_peft(model, tokenizer, texts, size):
    labels = [[*tokenizer.encode(label), tokenizer.eos_token_id] for label in LABELS]
    order, sums = np.argsort(list(map(len, labels))), torch.empty(len(texts), len(labels))
    for row, text in enumerate(texts):
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        for start in range(0, len(labels), size):
            batch = [labels[at] for at in order[start : start + size]]
            width = len(batch[-1])
            # Padding on the right needs no mask.
            targets = torch.tensor(
                [label + [-1] * (width - len(label)) for label in batch], device=model.device
            )
            inputs = torch.cat([targets.new_tensor([prompt] * len(batch)), targets[:, :-1].clamp(min=0)], 1)
            logits = model(input_ids=inputs, logits_to_keep=width, use_cache=False).logits
            losses = torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), targets.flatten(), ignore_index=-1, reduction="none"
            )
            sums[row, order[start : start + size]] = -losses.view_as(targets).sum(1).cpu()
    return sums.softmax(1).numpy()


def race(contenders, rounds):
    """Each contender's median seconds, and its result."""
    seconds, results = {name: [] for name in contenders}, {}
    for _, (name, work) in product(range(rounds), contenders.items()):
        start, results[name] = time.perf_counter(), work()
        seconds[name].append(time.perf_counter() - start)
    return {name: median(each) for name, each in seconds.items()}, results


def growth(predict, rows, seconds):
    return race({"ten times": partial(predict, rows)}, 1)[0]["ten times"] / seconds


def classes(args, folder):
    run = trained(args.model, folder, tickets(3 * len(LABELS)), 2)
    predict, rows = partial(looptrain.load(run).predict, details=True), tickets(args.class_rows)
    texts, device = [row["prompt"] for row in rows], "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoPeftModelForCausalLM.from_pretrained(run / "final", dtype=torch.float32).merge_and_unload()
    peft = partial(with_peft, model.to(device).eval(), AutoTokenizer.from_pretrained(run / "final"))
    predict(rows[:1])
    sizes, _ = race({size: partial(peft, texts[:1], size) for size in (8, 20, len(LABELS))}, 1)
    contenders = {
        "looptrain": partial(predict, rows),
        "PEFT": partial(peft, texts, min(sizes, key=sizes.get)),
    }
    seconds, results = race(contenders, args.rounds)
    ours = [[row["probabilities"][label] for label in LABELS] for row in results["looptrain"]]
    return seconds | {
        "speed-up": seconds["PEFT"] / seconds["looptrain"],
        "largest difference": float(np.abs(results["PEFT"] - ours).max()),
        "ten times the rows": growth(predict, tickets(10 * len(rows)), seconds["looptrain"]),
    }


def schema(args, folder):
    run = trained(args.model, folder, orders(200), args.steps, fields=["id", "item", "qty"])
    predict, rows = partial(looptrain.load(run).predict, max_new_tokens=48), orders(args.schema_rows)
    predict(rows[:1])
    guided = partial(predict, schema=True)
    seconds, results = race({"free": partial(predict, rows), "schema": partial(guided, rows)}, args.rounds)
    return seconds | {
        "added": seconds["schema"] / seconds["free"] - 1,
        "equal answers": float(np.mean(np.equal(results["free"], results["schema"]))),
        "ten times the rows": growth(guided, orders(10 * len(rows)), seconds["schema"]),
    }


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", choices=["classes", "schema"])
    parser.add_argument("--class-rows", type=int, default=4)
    parser.add_argument("--schema-rows", type=int, default=64)
    parser.add_argument("--steps", type=int, default=25, help="of training, for the schema")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        cases = [case for case in (classes, schema) if args.only in (None, case.__name__)]
        found = {case.__name__: case(args, Path(folder, case.__name__)) for case in cases}
    print(json.dumps({"cpu": cpu_name()} | found, indent=2))


if __name__ == "__main__":
    main()
