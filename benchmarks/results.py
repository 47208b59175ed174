"""A race's figures as Markdown."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from benchmarks.jobs import RANK, targets_in, tokens_in
from looptrain.model.architecture import fused_experts

COLUMNS = [
    "Contender",
    "Setting",
    "Tokens",
    "Tokens/s (range)",
    "Of the peak",
    "Peak memory",
    "Held-out loss",
]


def show(*lines):
    print(*lines, sep="\n", flush=True)


def line(cells):
    return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"


def header(columns):
    return f"\n{line(columns)}\n{line(['---'] * len(columns))}"


def operations(job):
    """Of the linear layers for each token, and of the head for all timed targets. Attention is left out."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.config["model.name"]))
    head = model.get_output_embeddings()
    layers = [each for each in model.modules() if isinstance(each, torch.nn.Linear | Conv1D)]
    shapes = [each.weight.shape for each in layers if each is not head]
    used = getattr(model.config, "num_experts_per_tok", 0)
    shapes += [weight.shape[1:] for weight in fused_experts(model).values()] * used
    each_weight = 4 if job.lora else 6  # a frozen weight needs no gradient
    adapter = 6 * RANK * sum(map(sum, shapes)) * job.lora
    per_token = each_weight * sum(shape.numel() for shape in shapes) + adapter
    return per_token, each_weight * head.weight.numel() * targets_in(job.timed_rows)


def setting_of(result):
    if not isinstance(result.setting, dict):
        return str(result.setting)
    return ", ".join(f"{key}={str(value).lower()}" for key, value in result.setting.items()) or "defaults"


def lead(ours, other):
    """Total tokens over total seconds, one against the other, and the range over the steps."""
    if ours is None or other is None or ours.error or other.error:
        return "not measured"
    steps = [first / second for first, second in zip(ours.speeds, other.speeds, strict=True)]
    return f"{ours.speed / other.speed:.2f}× ({min(steps):.2f} to {max(steps):.2f})"


class Table:
    """One job's table, printed a row at a time."""

    def __init__(self, job, peak):
        self.job, self.peak, self.results = job, peak, []
        self.per_token, self.of_head = operations(job)
        rows = job.timed_rows
        show(
            f"\nTimed: {len(job.timed)} steps of {job.batch} rows, with {tokens_in(rows):,} tokens and "
            f"{targets_in(rows):,} targets. Warm-up steps: {len(job.warm_up)}.",
            header(COLUMNS),
        )

    def add(self, result):
        self.results.append(result)
        show(line([result.name, setting_of(result), *self._cells(result)]))
        return result

    def _cells(self, result):
        if result.error:
            return ["", result.error, "", "", ""]
        figures = result.figures
        if sum(figures["tokens"]) != tokens_in(self.job.timed_rows):
            raise SystemExit(f"{result.name} was timed on other rows than the job's, so no ratio would hold.")
        work = self.per_token * figures["computed"] + self.of_head
        return [
            f"{sum(figures['tokens']):,}",
            f"{result.speed:,.0f} ({min(result.speeds):,.0f} to {max(result.speeds):,.0f})",
            f"{work / sum(figures['seconds']) / self.peak:.0%}",
            f"{figures['peak_bytes'] / 1e9:.2f} GB",
            "not finite" if figures["loss"] is None else f"{figures['loss']:.4f}",
        ]

    def close(self):
        """Print what each looptrain chose and warned of, and whose timed steps were not warm."""
        show("")
        for result in self.results:
            figures, name = result.figures, f"{result.name} ({setting_of(result)})"
            if "choices" in figures:
                keys = "packing", "micro_batch_tokens", "gradient_checkpointing", "compile"
                chosen = ", ".join(f"{key} {figures['choices'].get(key)}" for key in keys)
                show(f"- {name} computed {figures['computed']:,} tokens, with {chosen}.")
            if figures.get("compilations"):
                show(f"- {name} was not warm: its timed steps compiled {figures['compilations']} graphs.")
            for warning in figures["warnings"]:
                show(f"- {name}: {warning}")
        if first := next(filter(None, (each.figures.get("first_loss") for each in self.results)), None):
            show(f"- Held-out loss before training: {first:.4f}")


def show_profile(result):
    rows, step = result.figures["profile"], sum(result.figures["seconds"]) / len(result.figures["seconds"])
    total = sum(seconds for *_, seconds in rows)
    show(
        f"\nProfile of one warm step of looptrain ({setting_of(result)}). The rows add up to "
        f"{total * 1e3:,.1f} ms, and a timed step took {step * 1e3:,.1f} ms.",
        header(["Operation", "Calls", "ms", "Share"]),
    )
    for name, calls, seconds in rows:
        show(line([f"`{name[:90]}`", calls, f"{seconds * 1e3:.2f}", f"{seconds / (total or 1):.1%}"]))
