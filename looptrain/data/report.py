"""What the prepared data holds, and what about it deserves a warning. No text of the data is in it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from looptrain.config.schema import Config
from looptrain.data.store.cache import Store
from looptrain.data.store.split import Split

TRUNCATED = "cut at max_length"
UNREADABLE = "could not be read or rendered"
HISTOGRAM_BARS = 10


@dataclass(frozen=True)
class DataReport:
    rows: int  # as read, before any was dropped
    train_rows: int
    eval_rows: int
    train_examples: int
    eval_examples: int
    tokens: int  # in the training split
    targets: int
    eval_tokens: int
    eval_targets: int
    truncated: int
    dropped: dict[str, int]
    changed: dict[str, int]
    duplicates: int  # rows that repeat another and were kept
    eval_overlap: int
    stop_trained: float  # the share of rows that train a stop token
    lengths: dict[str, int]  # before any cut
    histogram: list[dict[str, int]]
    sources: list[dict[str, Any]]
    warnings: list[str]


def describe(
    config: Config, stores: Sequence[tuple[str, Store]], train: Split, held: Split, max_length: int
) -> DataReport:
    dropped: Counter[str] = Counter()
    changed: Counter[str] = Counter()
    for _, store in stores:
        dropped.update({reason: tally["count"] for reason, tally in store.facts.dropped.items()})
        changed.update({reason: tally["count"] for reason, tally in store.facts.changed.items()})
    lengths = np.concatenate([store.uncut_lengths for _, store in stores])
    ranks = np.percentile(lengths, [0, 50, 99, 100], method="inverted_cdf").tolist()
    train_digests, eval_digests = train.row_field("digest"), held.row_field("digest")
    kept = len(train) + len(held)
    report = DataReport(
        rows=sum(store.facts.rows for _, store in stores),
        train_rows=len(train),
        eval_rows=len(held),
        train_examples=len(train.example_lengths),
        eval_examples=len(held.example_lengths),
        tokens=int(train.example_lengths.sum()),
        targets=int(train.example_field("targets").sum()),
        eval_tokens=int(held.example_lengths.sum()),
        eval_targets=int(held.example_field("targets").sum()),
        truncated=changed.pop(TRUNCATED, 0),
        dropped=dict(dropped),
        changed=dict(changed),
        duplicates=kept - len(np.unique(train_digests)) - len(np.unique(eval_digests)),
        eval_overlap=int(np.isin(eval_digests, train_digests).sum()),
        stop_trained=sum(store.facts.rows_with_stop for _, store in stores) / kept,
        lengths=dict(zip(("min", "median", "p99", "max"), map(int, ranks), strict=True)),
        histogram=_histogram(lengths, int(ranks[2])),
        sources=[_source(name, store, train, held) for name, store in stores],
        warnings=[],
    )
    report.warnings.extend(_warnings(config, report, max_length))
    return report


def counted(count: int, noun: str = "row") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(tally: dict[str, Any]) -> str:
    """As in `rows 3, 8, 9, ...`."""
    rows = tally["rows"]
    more = ", ..." if tally["count"] > len(rows) else ""
    return f"row{'s' if len(rows) > 1 else ''} {', '.join(map(str, rows))}{more}"


def _source(name: str, store: Store, train: Split, held: Split) -> dict[str, Any]:
    facts = store.facts
    notices = list(dict.fromkeys(facts.notices))
    if marked := store.rows["held_out"].sum():
        kept = any(
            part.store is store and store.rows["held_out"][part.positions].any() for part in held.parts
        )
        fate = "are the held-out rows" if kept else "are not set apart"
        notices.append(f"the {counted(marked)} that the dump marks as eval {fate}.")
    return {
        "name": name,
        "format": facts.format,
        "columns": facts.columns,
        "unused_columns": facts.unused_columns,
        "rows": facts.rows,
        "train_rows": sum(len(part.positions) for part in train.parts if part.store is store),
        "eval_rows": sum(len(part.positions) for part in held.parts if part.store is store),
        "dropped": facts.dropped,
        "changed": facts.changed,
        "notices": notices,
    }


def _histogram(lengths: NDArray[Any], p99: int) -> list[dict[str, int]]:
    """Bars of equal width up to the 99th percentile, and one for the tail. Both ends are inclusive."""
    low, high = int(lengths.min()), int(lengths.max())
    width = (p99 - low) // HISTOGRAM_BARS + 1
    edges = list(range(low, p99 + width + 1, width))
    edges = [edge for edge in edges if edge <= high] + [high + 1]
    counts = np.histogram(lengths, edges)[0].tolist()
    return [{"from": a, "to": b - 1, "count": n} for a, b, n in zip(edges, edges[1:], counts, strict=False)]


def _warnings(config: Config, report: DataReport, max_length: int) -> list[str]:
    warnings = []
    for source in report.sources:
        name = source["name"]
        warnings += [f"{name}: {notice}" for notice in source["notices"]]
        for reason, tally in source["dropped"].items():
            warnings.append(f"{name}: {counted(tally['count'])} dropped: {reason} ({listed(tally)}).")
        for reason, tally in source["changed"].items():
            warnings.append(f"{name}: {counted(tally['count'])}: {reason} ({listed(tally)}).")
    if UNREADABLE in report.dropped:
        warnings.append('data.bad_rows = "error" stops at the first bad row, and says what is wrong with it.')
    if report.truncated:
        keeps = report.lengths["p99"] if report.lengths["p99"] > max_length else report.lengths["max"]
        share = "all" if keeps == report.lengths["max"] else "99% of"
        warnings.append(f"data.max_length is {max_length:,}; {keeps:,} would keep {share} rows whole.")
    if report.duplicates:
        warnings.append(f"Duplicates: {counted(report.duplicates)}. data.dedupe = true drops them.")
    if report.eval_overlap:
        warnings.append(
            f"Evaluation overlaps training in {report.eval_overlap:,} of its {counted(report.eval_rows)}, "
            "so the evaluation loss will look better than it is."
        )
    if config.data.eval_size and not report.eval_rows:
        warnings.append("There are too few different rows to hold any out, so nothing is evaluated.")
    return warnings
