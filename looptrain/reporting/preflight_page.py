"""The preflight report as the page that `looptrain inspect` shows in the terminal."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from looptrain.data.report import counted
from looptrain.reporting.preflight import Preflight, describe_memory, describe_source
from looptrain.reporting.text import megabytes
from looptrain.terminal import printable

OPEN, CLOSE = "⟦", "⟧"  # around the trained tokens, so that they show without colour
_BAR_WIDTH = 40
_PIECES_SHOWN = 8
_REFERENCES_SHOWN = 20
_CHARACTERS_SHOWN = 400  # the most that is shown of one prompt or answer


def page(report: Preflight, references: list[dict[str, Any]]) -> Group:
    """Build the page. `references` has each row's reference answer, if the method uses them."""
    sections = [("Data", _table(_data_lines(report)))]
    for example in report.examples:
        side = f", {example['side']}" if "side" in example else ""
        title = f"{example['source']}, row {example['row']}{side}: {counted(example['tokens'], 'token')}"
        role = f"{example['targets']:,} trained {OPEN}like this{CLOSE}"
        if not example["targets"]:
            role = "a prompt for sampled answers"
        sections.append((f"{title}, {role}", _with_targets_marked(example["pieces"])))
    if references and "reference" in references[0]:
        sections.append(("References, which the rewards compare with", _table(_reference_lines(references))))
    sections.append(("Lengths in tokens, before truncation", _table(_histogram(report))))
    sections.append(("Run", _table(_run_lines(report))))
    warnings = [("!", warning) for warning in report.warnings]
    sections.append(("Warnings", _table(warnings) if warnings else Text("None.")))
    parts: list[RenderableType] = []
    for title, body in sections:
        parts += [Text(printable(title), "bold"), Padding(body, (0, 0, 1, 2), expand=False)]
    return Group(*parts)


def _table(lines: Iterable[tuple[str, str]]) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in lines:
        table.add_row(Text(printable(label)), Text(printable(text)))
    return table


def _data_lines(report: Preflight) -> Iterator[tuple[str, str]]:
    for source in report.sources:
        text = describe_source(source)
        if len(report.sources) > 1:
            text += f"; {source.get('rows_per_epoch', 0):,} per epoch, {source['eval_rows']:,} held out"
        yield "Source", text
        if source["unused_columns"]:
            yield "", f"columns not used: {', '.join(source['unused_columns'])}"
    yield "Training", _size(report.train_rows, report.train_examples, report.tokens, report.targets)
    yield "Evaluation", _size(report.eval_rows, report.eval_examples, report.eval_tokens, report.eval_targets)
    if report.images:
        each = round(report.image_tokens / report.images)
        cached = report.memory.get("feature_bytes")
        on_disk = f"; encoded once, they take {megabytes(cached)} on the disk" if cached else ""
        yield "Images", f"{report.images:,} different ones, of {each:,} tokens on average{on_disk}"
    for note in report.notes:
        yield "Template", note
    if report.weighted_rows:
        yield "Weights", f"other than 1 in {counted(report.weighted_rows, 'training row')}"
    dropped = sum(report.dropped.values())
    yield "Dropped, cut", f"{dropped:,} dropped, {report.truncated:,} cut at {report.max_length:,} tokens"
    overlap = f"{counted(report.eval_overlap, 'eval row')} also in training"
    yield "Repeats", f"{counted(report.duplicates, 'duplicate')}, {overlap}"
    if report.targets:
        where = (
            "every row" if report.stop_trained == 1 else f"{min(report.stop_trained, 0.999):.1%} of the rows"
        )
        yield "Stop token", f"{report.stop_token} is trained in {where}"


def _size(rows: int, examples: int, tokens: int, targets: int) -> str:
    size = counted(rows) if examples == rows else f"{counted(rows)} in {counted(examples, 'example')}"
    trained = f", {targets:,} targets ({targets / tokens:.0%})" if targets else ""
    return f"{size}, {tokens:,} tokens{trained}" if rows else "none"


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


def _run_lines(report: Preflight) -> Iterator[tuple[str, str]]:
    yield "Model", report.model
    if variables := report.template_kwargs:
        yield "Template", ", ".join(f"{name} = {json.dumps(value)}" for name, value in variables.items())
    steps = f"{report.steps:,} of {counted(report.global_batch_size)}"
    yield "Steps", f"{steps}; {report.steps_per_epoch:,} per epoch, {report.warmup_steps:,} to warm up"
    yield "Prefixes", f"sharing them saves {report.prefix_saving:.0%} of the tokens"
    yield "Memory", describe_memory(report.memory)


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


def _histogram(report: Preflight) -> Iterator[tuple[str, str]]:
    tallest, lengths = max(bar["count"] for bar in report.histogram), report.lengths
    for bar in report.histogram:
        drawn = "█" * math.ceil(bar["count"] * _BAR_WIDTH / tallest)
        yield f"{bar['from']:,}-{bar['to']:,}", f"{drawn} {bar['count']:,}"
    yield "Median", f"{lengths['median']:,}"
    yield "Longest", f"{lengths['max']:,}; max_length = {lengths['p99']} keeps 99% whole"
