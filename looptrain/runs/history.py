"""Reading and writing metrics.jsonl and samples.jsonl, which a resume cuts back to its checkpoint."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from looptrain.storage.files import replace_non_finite, write_text

Line = dict[str, Any]  # one line of either file; each has a "step"
UNGRADED = "eval/rewards/judge_unreadable"  # the share of the prompts that a judge gave no reward
MANY_UNREADABLE = 0.2  # above that share, a judge decides nothing


def is_evaluation(line: Line) -> bool:
    return any(key.startswith("eval/") for key in line)


def is_conclusive(evaluation: Line) -> bool:
    """Whether an evaluation may pick the best step, and count for `patience`."""
    return bool(evaluation.get(UNGRADED, 0) <= MANY_UNREADABLE)


def read_lines(path: Path) -> list[Line]:
    """The file's complete lines. A kill, or a run that is still writing, can cut the last one short."""
    lines = []
    for text in path.read_bytes().split(b"\n") if path.exists() else []:
        try:
            line = json.loads(text)
        except ValueError:
            continue
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            lines.append(replace_non_finite(line))
    return lines


def keep_lines(path: Path, keep: Callable[[Line], bool]) -> list[Line]:
    """Rewrite the file with only the lines that `keep` accepts, and return them."""
    lines = [line for line in read_lines(path) if keep(line)]
    write_text(path, "".join(json.dumps(line) + "\n" for line in lines))
    return lines


def append_line(path: Path, line: Line) -> None:
    with path.open("a", encoding="utf-8", newline="\n") as file:
        file.write(json.dumps(line, allow_nan=False) + "\n")


def prompt_key(sample: dict[str, Any]) -> tuple[str, ...]:
    """What tells two samples' prompts apart: the text, and the thumbnails of any images.

    An episode also has its row, since an environment may hide different tasks behind one prompt.
    """
    return sample["prompt"], sample.get("row", ""), *sample.get("images", ())


def with_initial_answers(generations: list[Line], current: Line) -> list[dict[str, Any]]:
    """The samples of `current`, each with step 0's answer in `before`, and its other keys as `before_KEY`."""
    first = generations[0]["samples"] if generations and generations[0]["step"] == 0 else []
    before = {
        prompt_key(each): {f"before_{key}": each[key] for key in ("cut", "reward", "episode") if key in each}
        | {"before": each["answer"]}
        for each in first
    }
    return [sample | before.get(prompt_key(sample), {"before": ""}) for sample in current["samples"]]
