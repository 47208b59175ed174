"""A calculator as a tool, and synthetic rows to learn it from. docs/agents.md goes through it.

`python examples/calculator.py` writes calculator-chats.jsonl and calculator-problems.jsonl.
"""

import json
import random
from operator import add, mul, sub, truediv
from pathlib import Path

OPERATORS = {"+": add, "-": sub, "*": mul, "/": truediv}
# Each story takes two steps. The first operator joins a and b, and the second joins that result and c.
STORIES = {
    "A shop has {a} pens and gets {b} more. Then it sells {c}. How many has it now?": "+-",
    "A bus has {a} riders, and {b} get off. Then {c} get on. How many ride now?": "-+",
    "There are {a} boxes of {b} eggs each, and {c} more eggs. How many eggs are there?": "*+",
    "A farm has {a} rows of {b} trees each, and cuts {c} down. How many are left?": "*-",
    "A tank holds {a} litres. It loses {b}, and then it loses {c}. How many are left?": "--",
    "A team scores {a} points, then {b} more, and then {c} more. What is its total?": "++",
}


def calculate(a: float, operator: str, b: float) -> str:
    """Do one step of arithmetic.

    Args:
        a: The first number.
        operator: One of + - * /
        b: The second number.
    """
    if operator not in OPERATORS:
        raise ValueError("The operator must be one of + - * /")
    return f"{OPERATORS[operator](float(a), float(b)):.12g}"


def problem(draw: random.Random) -> tuple[dict, list[dict]]:
    """A row with a question and its answer, and the turns that get there."""
    story, (first, second) = draw.choice([*STORIES.items()])
    a, b, c = draw.randint(200, 999), draw.randint(11, 99), draw.randint(11, 99)
    question, turns = {"role": "user", "content": story.format(a=a, b=b, c=c)}, []
    for operator, other in (first, b), (second, c):
        call = {"name": "calculate", "arguments": {"a": a, "operator": operator, "b": other}}
        a = int(calculate(a, operator, other))
        turns.append({"role": "assistant", "tool_calls": [{"type": "function", "function": call}]})
        turns.append({"role": "tool", "content": str(a)})
    return {"prompt": [question], "answer": str(a)}, [*turns, {"role": "assistant", "content": f"It is {a}."}]


def write(name: str, rows: list[dict]) -> None:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    from transformers.utils import get_json_schema

    draw, tools = random.Random(0), [get_json_schema(calculate)]
    problems = [problem(draw) for _ in range(450)]
    chats = [{"messages": row["prompt"] + turns, "tools": tools} for row, turns in problems[:50]]
    write("calculator-chats.jsonl", chats)
    write("calculator-problems.jsonl", [row for row, _ in problems[50:]])
