"""The preflight report as the page that `looptrain inspect` shows in the terminal."""

import json
from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from looptrain.data.report import counted
from looptrain.reporting.preflight import describe_source, gigabytes
from looptrain.terminal import printable

OPEN, CLOSE = "⟦", "⟧"  # around the trained tokens, so that they show without colour
_BAR_WIDTH = 40
_PIECES_SHOWN = 8
_REFERENCES_SHOWN = 20
_CHARACTERS_SHOWN = 400  # of each piece


def page(report: dict[str, Any]) -> Group:
    """Lay out the report that `preflight` built."""
    sections = [("Data", _table(_data_lines(report)))]
    for example in report["examples"]:
        side = f", {example['side']}" if "side" in example else ""
        title = f"{example['source']}, row {example['row']}{side}: {counted(example['tokens'], 'token')}"
        role = "to be replaced by sampled answers," if report.get("method") == "grpo" else "trained"
        sections.append(
            (
                f"{title}, {example['targets']:,} {role} {OPEN}like this{CLOSE}",
                _with_targets_marked(example["pieces"]),
            )
        )
    if references := report.get("references"):
        sections.append(("References, which the rewards compare with", _table(_reference_lines(references))))
    sections.append(("Lengths in tokens, before any cut", _histogram(report)))
    sections.append(("Run", _table(_run_lines(report))))
    notes = report["warnings"]
    sections.append(("Warnings", _table(("!", note) for note in notes) if notes else Text("None.")))
    return Group(
        *(
            part
            for title, body in sections
            for part in (Text(printable(title), "bold"), Padding(body, (0, 0, 1, 2), expand=False))
        )
    )


def _table(lines: Any) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in lines:
        table.add_row(Text(printable(label)), Text(printable(text)))
    return table


def _data_lines(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for source in report["sources"]:
        text = describe_source(source)
        if len(report["sources"]) > 1:
            text += f"; {source.get('rows_per_epoch', 0):,} an epoch, {source['eval_rows']:,} held out"
        yield "Source", text
        if source["unused_columns"]:
            yield "", f"columns not used: {', '.join(source['unused_columns'])}"
    for label, split, prefix in (("Training", "train", ""), ("Evaluation", "eval", "eval_")):
        rows, examples = report[f"{split}_rows"], report[f"{split}_examples"]
        tokens, targets = report[f"{prefix}tokens"], report[f"{prefix}targets"]
        size = counted(rows) + f" in {counted(examples, 'example')}" * (examples != rows)
        yield (
            label,
            f"{size}, {tokens:,} tokens, {targets:,} targets ({targets / tokens:.0%})" if rows else "none",
        )
    dropped = sum(report["dropped"].values())
    yield (
        "Dropped, cut",
        f"{dropped:,} dropped, {report['truncated']:,} cut at {report['max_length']:,} tokens",
    )
    yield (
        "Repeats",
        f"{counted(report['duplicates'], 'duplicate')}, "
        f"{counted(report['eval_overlap'], 'held-out row')} that training gives away",
    )
    share = report["stop_trained"]
    where = "every row" if share == 1 else f"{min(share, 0.999):.1%} of the rows"
    yield "Stop token", f"{report['stop_token']} is trained in {where}"


def _reference_lines(references: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    if not any(each["reference"] for each in references):
        yield "None", 'if a column holds them, name it with data.columns = { completion = "NAME" }'
        return
    for each in references[:: -(-len(references) // _REFERENCES_SHOWN)]:
        text = " ".join((each["reference"] or "(none)").split())
        text = text if len(text) <= 60 else f"...{text[-57:]}"
        if "final_number" in each:
            text += f"  -> final_number reads {each['final_number'] or 'nothing'}"
        yield f"{each['source']}, row {each['row']}", text
    if len(references) > _REFERENCES_SHOWN:
        yield "", f"--json and --dump FILE have all {len(references):,}"


def _run_lines(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Model", report["model"]
    if variables := report["template_kwargs"]:
        yield "Template", ", ".join(f"{name} = {json.dumps(value)}" for name, value in variables.items())
    steps = f"{report['steps']:,} of {counted(report['global_batch_size'])}"
    yield "Steps", f"{steps}; {report['steps_per_epoch']:,} an epoch, {report['warmup_steps']:,} to warm up"
    yield "Prefixes", f"sharing them saves {report['prefix_saving']:.0%} of the tokens"
    if memory := report["memory"]:
        needed, available = gigabytes(memory["needed_bytes"]), gigabytes(memory["available_bytes"])
        yield "Memory", f"about {needed}; {memory['device']} has {available}"


def _with_targets_marked(pieces: list[dict[str, Any]]) -> RenderableType:
    text = Text(overflow="fold")
    for piece in pieces[:_PIECES_SHOWN]:
        shown, half = piece["text"], _CHARACTERS_SHOWN // 2
        if len(shown) > _CHARACTERS_SHOWN + 40:
            shown = f"{shown[:half]} [{len(shown) - 2 * half:,} more characters] {shown[-half:]}"
        shown = printable(shown)
        text.append(
            f"{OPEN}{shown}{CLOSE}" if piece["target"] else shown, "green" if piece["target"] else "dim"
        )
    if left := sum(piece["target"] for piece in pieces[_PIECES_SHOWN:]):
        text.append(f"\n[{counted(left, 'more answer')}]", "dim")
    return text


def _histogram(report: dict[str, Any]) -> RenderableType:
    table = Table.grid(padding=(0, 1))
    for justify in ("right", "right", "left"):
        table.add_column(justify=justify)
    tallest = max(bar["count"] for bar in report["histogram"])
    for bar in report["histogram"]:
        width = -(-bar["count"] * _BAR_WIDTH // tallest)
        colour = "yellow" if bar["to"] > report["max_length"] else "cyan"
        table.add_row(f"{bar['from']:,}-{bar['to']:,}", f"{bar['count']:,}", Text("█" * width, colour))
    lengths = report["lengths"]
    summary = f"median {lengths['median']:,}, longest {lengths['max']:,}; "
    summary += f"max_length = {lengths['p99']} keeps 99% whole"
    return Group(table, Text(summary))
