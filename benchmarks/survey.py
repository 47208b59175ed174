"""Train, compare, merge and reload every causal and image-text architecture in Transformers, made tiny.

    python -m benchmarks.survey                  # all of them, as a table for docs/models.md
    python -m benchmarks.survey llama qwen3_5    # these alone

Each runs in a process of its own. The exit code is 1 where any is neither right nor refused before training.
"""

import argparse
import contextlib
import gc
import io
import json
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from peft import PeftModel
from safetensors import safe_open
from transformers.models.auto import modeling_auto

import looptrain
from benchmarks.shrink import tiny_model
from looptrain.batching.collators import collate
from looptrain.compat import import_bitsandbytes
from looptrain.data.example import Example
from looptrain.export.formats import export_run
from looptrain.model.architecture import fused_experts
from looptrain.model.policy import Policy
from looptrain.model.probes import choose_paths
from looptrain.runs.history import read_lines
from looptrain.runs.result import load_result
from looptrain.runs.stored import StoredRun
from tests.tiny import make_tokenizer

_SECONDS = 300  # for one architecture
_ALLOWED_GRADIENT_ERROR, _ALLOWED_LOSS_ERROR = 1e-4, 1e-5  # relative, in fp32
_ALLOWED_MERGED_ERROR = 5e-3  # of the loss; a merge is in 16 bits


class Outcome(NamedTuple):
    status: str  # right, refused, not built or WRONG
    detail: str  # the layout, or the reason


def examples() -> list[Example]:
    """Synthetic rows with prefixes of several lengths in common, some longer than a window and a chunk."""
    draw = np.random.default_rng(0)
    trunk = draw.integers(3, 256, 30)
    shapes = (30, 60), (30, 9), (12, 20), (12, 5), (5, 31), (0, 14)
    rows = [np.r_[trunk[:shared], draw.integers(3, 256, own)] for shared, own in shapes]
    return [Example(row.astype(np.int32), np.arange(len(row)) >= len(row) // 2) for row in rows]


def survey(model_type: str, folder: Path) -> Outcome:
    try:
        model = tiny_model(model_type)
        model.save_pretrained(folder / "base")
        stock = type(model).from_pretrained(folder / "base", attn_implementation="eager")
    except Exception as error:
        return Outcome("not built", f"{type(error).__name__}: {error}")
    make_tokenizer().save_pretrained(folder / "base")
    run = StoredRun(folder / "run")
    try:
        result = looptrain.train(_config(folder, has_experts=bool(fused_experts(model))))
    except looptrain.InputError as error:
        if any("train/loss" in line for line in read_lines(run.metrics)):
            raise
        return Outcome("refused", str(error).replace(str(folder / "base"), "it"))

    adapted = PeftModel.from_pretrained(stock, result.final, is_trainable=True).eval()
    loss = _own_loss(adapted)
    loss.backward()
    _compare_gradients(run, adapted, float(loss.detach()))
    merged = export_run(run, "merged")
    if lost := _tensor_names(folder / "base") - _tensor_names(merged):
        raise AssertionError(f"the merge lacks {len(lost)} tensors, such as {min(lost)}")
    reloaded = type(model).from_pretrained(merged, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        _require_close("the merged model's loss", _own_loss(reloaded), loss, _ALLOWED_MERGED_ERROR)
    return Outcome("right", result.summary["choices"]["packing"]["value"])


def _config(folder: Path, has_experts: bool) -> Any:
    rows = ({"input_ids": each.input_ids.tolist(), "labels": each.labels.tolist()} for each in examples())
    data = folder / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    tables = {
        "model": {"name": str(folder / "base")},
        "lora": {"rank": 4, "alpha": 4, "targets": ["all-linear", *["experts"] * has_experts]},
        "data": {"path": str(data), "eval_size": 2},
        "train": {"output_dir": str(folder / "run"), "epochs": 2, "learning_rate": 5e-3, "warmup": 0},
        "eval": {"samples": 1, "max_new_tokens": 2, "every": 2},
        "log": {"trackers": []},
    }
    return looptrain.build_config(tables, {"train.precision": "fp32", "train.device": "cpu"})


def _own_loss(model: Any) -> Any:
    """The summed loss by the model's own forward pass, on one example at a time."""
    total = torch.zeros(())
    for example in examples():
        ids, labels = torch.from_numpy(example.input_ids).long(), torch.from_numpy(example.labels).long()
        logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
        total = total + torch.nn.functional.cross_entropy(logits.float(), labels[1:], reduction="sum")
    return total


def _compare_gradients(run: StoredRun, stock: Any, stock_loss: float) -> None:
    """Compare the trained adapter's loss and gradient on the fast paths, half recomputed, with stock's."""
    model = load_result(run).model
    weights = {name: weight for name, weight in stock.named_parameters() if weight.requires_grad}
    ours = {name: model.get_parameter(name).requires_grad_() for name in weights}
    policy = Policy(model, torch.float32, torch.device("cpu")).eval()
    choose_paths(policy, examples()[0], "auto", 128)
    policy.layers.checkpointed = len(policy.layers) // 2
    total = policy.cross_entropy(collate(examples(), policy.packing)).total
    total.backward()
    _require_close("the loss", total, torch.tensor(stock_loss), _ALLOWED_LOSS_ERROR)
    found, right = (
        torch.cat([(0 * each if each.grad is None else each.grad).flatten() for each in side.values()])
        for side in (ours, weights)
    )
    _require_close("the gradient", found, right, _ALLOWED_GRADIENT_ERROR)


def _require_close(what: str, found: torch.Tensor, right: torch.Tensor, allowed: float) -> None:
    if not (error := float(((found - right).norm() / right.norm()).detach())) <= allowed:
        raise AssertionError(f"{what} is off by {error:.2g}")


def _tensor_names(folder: Path) -> set[str]:
    return {name for file in folder.glob("*.safetensors") for name in safe_open(file, "pt").keys()}  # noqa: SIM118


def _child(model_type: str, parent: Connection, verbose: bool) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as quiet:
        os.environ["LOOPTRAIN_CACHE"] = folder
        if not verbose:
            transformers.logging.set_verbosity(transformers.logging.CRITICAL)
            quiet.enter_context(contextlib.redirect_stderr(io.StringIO()))
        try:
            outcome = survey(model_type, Path(folder))
        except Exception as error:
            traceback.print_exc()
            outcome = Outcome("WRONG", f"{type(error).__name__}: {error}")
    parent.send(outcome._replace(detail=" ".join(outcome.detail.split())))


def _in_own_process(model_type: str, verbose: bool) -> Outcome:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_child, args=(model_type, sender, verbose))
    process.start()
    sender.close()
    try:
        outcome: Outcome = (
            receiver.recv() if receiver.poll(_SECONDS) else Outcome("WRONG", "it took too long")
        )
    except EOFError:
        outcome = Outcome("WRONG", "its process died")
    process.kill()
    process.join()
    return outcome


def table(outcomes: dict[str, Outcome]) -> str:
    """A row for each layout and each reason, with its architectures."""
    groups = defaultdict(list)
    for name, (status, detail) in outcomes.items():
        # The first clause, without the setting's and the architecture's names, is the same for a reason.
        reason = re.sub(r"^\S+: (in \S+, |it is a \S+ model and |\S+ (?=cannot))?", "", detail)
        reason = re.split(r" \(|[;.]( |$)", reason)[0]
        groups[status, "" if status == "not built" else reason].append(name)
    order = ["right", "refused", "WRONG", "not built"]
    rows = sorted(groups.items(), key=lambda item: (order.index(item[0][0]), -len(item[1])))
    lines = [
        f"| {status} | {reason} | {len(names)} | {', '.join(names)} |" for (status, reason), names in rows
    ]
    return "\n".join(
        ["| Result | Layout or reason | Count | Architectures |", "| --- | --- | --- | --- |", *lines]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("architectures", nargs="*", help="model types; the default is all")
    parser.add_argument("--verbose", action="store_true", help="show each run's output")
    args = parser.parse_args()
    everything = {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    everything |= {*modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    torch.set_num_threads(1)  # a forked process cannot use its parent's pool of threads
    import_bitsandbytes()  # once here, and not in each process
    gc.freeze()
    outcomes = {}
    for name in args.architectures or sorted(everything):
        outcomes[name] = _in_own_process(name, args.verbose)
        print(f"{name}: {outcomes[name].status}, {outcomes[name].detail[:300]}", file=sys.stderr, flush=True)
    built = [outcome.status for outcome in outcomes.values() if outcome.status != "not built"]
    print(
        f"Transformers {transformers.__version__}: {built.count('right')} of {len(built)} built are right.\n"
    )
    print(table(outcomes))
    return int("WRONG" in built)


if __name__ == "__main__":
    sys.exit(main())
