"""Time the preparation of ten times the turns and the columns, and `init` on a large file.

    python -m benchmarks.prepare_scaling

The data is synthetic. Each measurement is taken as in prepare.py, which also times ten times the rows.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.prepare import MODEL, measure, write_chats

# It rewrites earlier turns, so each answer that has reasoning is a sequence of its own.
LAST_REASONING_ONLY = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ '<think>' + m.reasoning_content + '</think>' if loop.last and m.reasoning_content }}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def write_long_chats(path, messages, text, reasoning):
    with path.open("w", encoding="utf-8") as file:
        for row in range(100):
            chat = [
                {"role": ("user", "assistant")[n % 2], "content": f"{text} {row}-{n}"}
                | ({"reasoning_content": text} if reasoning and n % 2 else {})
                for n in range(messages)
            ]
            file.write(json.dumps({"messages": chat}) + "\n")


def write_wide_table(path, columns):
    header = ["question", "answer", *(f"c{n}" for n in range(columns - 2))]
    rows = [[f"Boat {n}?", f"Pier {n}.", *["x"] * (columns - 2)] for n in range(2000)]
    path.write_text("".join(",".join(cells) + "\n" for cells in [header, *rows]), encoding="utf-8")


ENGLISH, CHINESE = "The ferry leaves from the north pier at dusk.", "渡轮黄昏时从北码头出发。"
CASES = {
    "Messages in each of 100 chats": ("jsonl", 200, partial(write_long_chats, text=ENGLISH, reasoning=False)),
    "The same, with reasoning": ("jsonl", 200, partial(write_long_chats, text=ENGLISH, reasoning=True)),
    "The same, in Chinese": ("jsonl", 200, partial(write_long_chats, text=CHINESE, reasoning=True)),
    "Columns in each of 2,000 rows": ("csv", 1_600, write_wide_table),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=2, help="the size of the file for init")
    args = parser.parse_args()
    print("| What grows | From, to | Seconds | Ratio | Peak GB |\n" + "| --- " * 5 + "|")
    for label, (suffix, size, write) in CASES.items():
        results = []
        for count in size, 10 * size:
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder) / f"rows.{suffix}", count)
                Path(f"{path}.jinja").write_text(LAST_REASONING_ONLY, encoding="utf-8")
                results.append(measure("with its template", MODEL, path, Path(folder) / "cache"))
        small, large = results
        seconds = f"{small.seconds:.1f}, {large.seconds:.1f} | {large.seconds / small.seconds:.1f}"
        memory = f"{small.peak_gigabytes:.2f}, {large.peak_gigabytes:.2f}"
        print(f"| {label} | {size:,}, {10 * size:,} | {seconds} | {memory} |", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_chats(path := Path(folder) / "chats.jsonl", 20_000)
        chats = path.read_bytes()
        with path.open("ab") as file:
            while file.tell() < args.gigabytes * 1e9:
                file.write(chats)
        figures = measure("init", MODEL, path, Path(folder) / "cache")
    seconds, memory = figures.seconds_with_imports, figures.peak_gigabytes
    print(f"\ninit on {args.gigabytes:g} GB: {seconds:.1f} s with imports, {memory:.2f} GB")


if __name__ == "__main__":
    main()
