"""The report on prepared data: counts, lengths and warnings. It holds no text from the rows."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from looptrain.config.schema import DataConfig, SourceConfig
from looptrain.data.render.rows import Adaptation, Change, Dropped
from looptrain.data.store.cache import Store
from looptrain.data.store.counts import Tally
from looptrain.data.store.overlap import OVERLAPS, overlap_kinds, trained_digests
from looptrain.data.store.split import Split

_HISTOGRAM_BARS = 10


class LoadedSource(NamedTuple):
    name: str
    config: SourceConfig
    store: Store


@dataclass(frozen=True)
class DataReport:
    """The numbers that `inspect` shows. The field names are the keys of its JSON output."""

    rows: int  # rows read, before any was dropped
    train_rows: int
    eval_rows: int
    train_examples: int
    eval_examples: int
    tokens: int  # counted over the training rows
    targets: int
    longest_answer: int  # the most targets of one training example
    eval_tokens: int
    eval_targets: int
    truncated: int
    weighted_rows: int  # training rows in which a target has a weight other than 1
    dropped: dict[str, int]
    changed: dict[str, int]
    duplicates: int  # rows that repeat another and were kept
    eval_overlap: int  # held-out rows that equal a training row, lie inside one or have its prompt
    eval_overlap_by_kind: dict[str, int]
    stop_trained: float  # the share of rows that train a stop token
    images: int  # distinct ones, in all rows
    image_tokens: int  # of those, each counted once
    lengths: dict[str, int]  # min, median, p99 and max, in tokens before truncation
    histogram: list[dict[str, int]]
    sources: list[dict[str, Any]]
    warnings: list[str]
    notes: list[str]  # adaptations to the chat template, which need no action, so only `inspect` shows them


def describe(
    loaded: list[LoadedSource],
    train: Split,
    held_out: Split,
    max_length: int,
    max_positions: int,
    settings: DataConfig,
) -> DataReport:
    """Add up the counts of all sources."""
    stores = [source.store for source in loaded]
    dropped: Counter[str] = Counter()
    changed: Counter[str] = Counter()
    for store in stores:
        dropped.update({reason: tally["count"] for reason, tally in store.summary.counts.dropped.items()})
        changed.update({reason: tally["count"] for reason, tally in store.summary.counts.changed.items()})
    lengths = np.concatenate([store.arrays["uncut_lengths"] for store in stores])
    percentiles = np.percentile(lengths, [0, 50, 99, 100], method="inverted_cdf").tolist()
    train_digests, eval_digests = train.row_field("digest"), held_out.row_field("digest")
    kept = len(train) + len(held_out)
    kinds = overlap_kinds(trained_digests(train), held_out).tolist() if len(held_out) else []
    overlaps = {kind: kinds.count(kind) for kind in OVERLAPS}
    images = np.union1d(train.images(), held_out.images())
    report = DataReport(
        rows=sum(store.summary.counts.rows for store in stores),
        train_rows=len(train),
        eval_rows=len(held_out),
        train_examples=len(train.example_lengths),
        eval_examples=len(held_out.example_lengths),
        tokens=int(train.example_lengths.sum()),
        targets=int(train.example_field("targets").sum()),
        longest_answer=int(train.example_field("targets").max(initial=0)),
        eval_tokens=int(held_out.example_lengths.sum()),
        eval_targets=int(held_out.example_field("targets").sum()),
        truncated=changed.pop(Change.TRUNCATED, 0),
        weighted_rows=int(train.row_field("is_weighted").sum()),
        dropped=dict(dropped),
        changed=dict(changed),
        duplicates=kept - len(np.unique(train_digests)) - len(np.unique(eval_digests)),
        eval_overlap=sum(overlaps.values()),
        eval_overlap_by_kind=overlaps,
        stop_trained=sum(int(split.row_field("trains_stop").sum()) for split in (train, held_out)) / kept,
        images=len(images),
        image_tokens=int(images["tokens"].sum()),
        lengths=dict(zip(("min", "median", "p99", "max"), map(int, percentiles), strict=True)),
        histogram=_histogram(lengths, int(percentiles[2])),
        sources=[_source_report(source, train, held_out) for source in loaded],
        warnings=[],
        notes=[],
    )
    for source in report.sources:
        name = source["name"]
        report.warnings.extend(f"{name}: {notice}" for notice in source["notices"])
        for reason, tally in source["dropped"].items():
            report.warnings.append(
                f"{name}: {counted(tally['count'])} dropped: {reason} ({row_numbers(tally)})."
            )
        for change, tally in source["changed"].items():
            lines = report.notes if change in set(Adaptation) else report.warnings
            lines.append(f"{name}: {counted(tally['count'])}: {change} ({row_numbers(tally)}).")
    if shared := len(np.intersect1d(train.images(), held_out.images())):
        report.warnings.append(
            f"The eval rows share {counted(shared, 'image')} with training, so they may not show how the "
            "model does on new images."
        )
    report.warnings.extend(_remedies(report, max_length, max_positions, settings))
    return report


def counted(count: int, noun: str = "row") -> str:
    """A count with its noun, as in `1 row` or `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def row_numbers(tally: Tally) -> str:
    """The first rows of a tally, as in `rows 3, 8, 9, ...`."""
    rows = tally["rows"]
    more = ", ..." if tally["count"] > len(rows) else ""
    return f"row{'s' if len(rows) > 1 else ''} {', '.join(map(str, rows))}{more}"


def _source_report(source: LoadedSource, train: Split, held_out: Split) -> dict[str, Any]:
    name, config, store = source
    summary = store.summary
    notices = list(summary.notices)
    if marked := store.rows["held_out"].sum():
        kept = any(
            part.store is store and store.rows["held_out"][part.positions].any() for part in held_out.parts
        )
        outcome = "are the held-out rows" if kept else "are not set apart"
        notices.append(f"the {counted(marked)} with split = eval {outcome}.")
    return {
        "name": name,
        "format": ", ".join(summary.formats),
        "columns": summary.columns,
        "unused_columns": summary.unused_columns,
        "transform": config.transform,
        "split_by": config.split_by,
        "revision": config.revision,
        "commit": summary.commit,
        "rows": summary.counts.rows,
        "train_rows": sum(len(part.positions) for part in train.parts if part.store is store),
        "eval_rows": sum(len(part.positions) for part in held_out.parts if part.store is store),
        "dropped": summary.counts.dropped,
        "changed": summary.counts.changed,
        "notices": notices,
    }


def _histogram(lengths: NDArray[Any], p99: int) -> list[dict[str, int]]:
    """Count lengths in equal bars up to the 99th percentile, and one bar for the rest. Ends are inclusive."""
    low, high = int(lengths.min()), int(lengths.max())
    width = (p99 - low) // _HISTOGRAM_BARS + 1
    edges = list(range(low, p99 + width + 1, width))
    edges = [edge for edge in edges if edge <= high] + [high + 1]
    counts = np.histogram(lengths, edges)[0].tolist()
    return [{"from": a, "to": b - 1, "count": n} for a, b, n in zip(edges, edges[1:], counts, strict=False)]


def _remedies(report: DataReport, max_length: int, max_positions: int, settings: DataConfig) -> list[str]:
    """Warnings that name the setting to change."""
    warnings = []
    if Dropped.UNREADABLE in report.dropped:
        warnings.append('data.bad_rows = "error" stops at the first bad row, and says what is wrong with it.')
    if report.truncated:
        needed = report.lengths["p99"] if report.lengths["p99"] > max_length else report.lengths["max"]
        share = "all" if needed == report.lengths["max"] else "99% of"
        remedy = f"data.max_length is {max_length:,}; {needed:,} would keep {share} rows whole."
        if needed > max_positions:
            remedy = (
                f'The model takes {max_positions:,} tokens. data.too_long = "drop" leaves longer rows out.'
            )
        warnings.append(remedy)
    if report.duplicates:
        warnings.append(f"Duplicates: {counted(report.duplicates)}. data.dedupe = true drops them.")
    if report.eval_overlap:
        counts = report.eval_overlap_by_kind
        described = ", ".join(f"{count:,} {OVERLAPS[kind]}" for kind, count in counts.items() if count)
        remedy = "Set data.split_by to a column that tells which chat or document a row is from."
        if settings.eval_path:
            remedy = "Take those rows out of data.eval_path."
        warnings.append(
            f"Evaluation overlaps training in {report.eval_overlap:,} of its {counted(report.eval_rows)} "
            f"({described}). They stay out of the verdict, but lower eval/loss. {remedy}"
        )
    if settings.eval_size and not report.eval_rows:
        what = "values of data.split_by" if any(source["split_by"] for source in report.sources) else "rows"
        warnings.append(f"There are too few different {what} to hold any out, so nothing is evaluated.")
    return warnings
