"""A comparison and its verdict as text. The report shows the same cells."""

from collections.abc import Iterator
from typing import Any

from looptrain.reporting.text import CHAT_MARKER, excerpt, format_change, format_figure

_MAX_CLASSES_SHOWN = 12
_LARGE_DIVERGENCE = 0.7  # nats a token: the base's tokens are then about half as likely
Table = list[list[str]]  # its first row is the heading


def side_names(comparison: dict[str, Any]) -> list[str]:
    return list(comparison.get("runs", ["base", "tuned"]))


def figures_table(comparison: dict[str, Any]) -> Table:
    """A row for each figure that covers any rows."""
    table = [["", "rows", *side_names(comparison), "change (95% interval)", "improved", "regressed"]]
    for name, figure in comparison["tuned"]["scores"].items():
        if not figure["count"] or (name, comparison.get("figure")) == ("loss", "reward"):  # its negative
            continue
        before = comparison["base"]["scores"][name]["value"]
        row = [name.replace("_", " "), f"{figure['count']:,}"]
        row += [format_figure(name, before), format_figure(name, figure["value"])]
        change = comparison["difference"].get(name)
        row += (
            [_with_interval(name, change), f"{change['improved']:,}", f"{change['regressed']:,}"]
            if change
            else [""] * 3
        )
        table.append(row)
    return table


def confusion_table(comparison: dict[str, Any]) -> Table:
    """The tuned model's answers to each class. Beyond the largest classes, answers count as `other`."""
    classes = comparison["tuned"].get("classes")
    if not classes:
        return []
    names = [excerpt(name) for name in classes["names"][:_MAX_CLASSES_SHOWN]]
    rows = [[*row[: len(names)], sum(row[len(names) :])] for row in classes["confusion"][: len(names)]]
    heading = ["reference \\ answer", *(str(number) for number in range(1, len(names) + 1)), "other"]
    return [
        heading,
        *(
            [f"{at} {name}", *map(str, row)]
            for at, (name, row) in enumerate(zip(names, rows, strict=True), 1)
        ),
    ]


def remarks(comparison: dict[str, Any]) -> Iterator[str]:
    """The sentences that go under the figures."""
    if classes := comparison["tuned"].get("classes"):
        share, f1 = classes["commonest_share"], classes["commonest_macro_f1"]
        yield f"Always naming the majority class would get {share:.1%} right, with a macro F1 of {f1:.1%}."
        if (count := classes.get("count", len(classes["names"]))) > _MAX_CLASSES_SHOWN:
            yield f"The confusion matrix shows the {_MAX_CLASSES_SHOWN} largest of {count} classes."
    if forgetting := comparison.get("forgetting"):
        change, divergence = forgetting["loss"], format_figure("loss", forgetting["divergence"]["value"])
        yield (
            f"Forgetting, on {change['count']} general texts: the loss changed by "
            f"{_with_interval('loss', change)} from {format_figure('loss', forgetting['base_loss'])}, and "
            f"the divergence from the base is {divergence} nats a token."
        )
        if (forgetting["divergence"]["value"] or 0) > _LARGE_DIVERGENCE:
            yield "That is a lot. If the model must stay general, train it less, or mix in general rows."
    yield from comparison["notes"]


def comparison_text(comparison: dict[str, Any]) -> str:
    """The verdict comes last, where a terminal leaves it in view."""
    parts = [_worst_answer(row, side_names(comparison)) for row in comparison.get("worst", ())]
    parts += [_aligned(table) for table in (confusion_table(comparison), figures_table(comparison)) if table]
    warnings = [f"warning: {warning}" for warning in comparison["warnings"]]
    return "\n\n".join(
        [*parts, "\n".join([*remarks(comparison), f"Verdict: {comparison['headline']}", *warnings])]
    )


def _with_interval(name: str, change: dict[str, Any]) -> str:
    ends = " to ".join(format_change(name, end) for end in change["interval"] or ())
    return format_change(name, change["value"]) + (f" ({ends})" if ends else "")


def _worst_answer(row: dict[str, Any], names: list[str]) -> str:
    texts = {
        "prompt": excerpt(CHAT_MARKER.sub(" ", row["prompt"]), from_end=True),
        "reference": excerpt(row["reference"]),
    }
    for label, prefix in zip(
        names if names == ["base", "tuned"] else ["first", "second"], ("base_", ""), strict=True
    ):
        texts[label] = excerpt(row[f"{prefix}answer"]) + " [cut]" * row[f"{prefix}cut"]
    lines = [f"  {label:<9}  {text}" for label, text in texts.items()]
    return "\n".join(
        [
            f"Among the worst: {row['source']}, row {row['row']}, loss {format_figure('loss', row['loss'])}",
            *lines,
        ]
    )


def _aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in table)
    return "\n".join("  ".join(cells).rstrip() for cells in lines)
