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
    return f"{OPERATORS[operator](float(a), float(b)):.12g}"


def numbers(draw: random.Random) -> dict[str, int]:
    return {"a": draw.randint(200, 999), "b": draw.randint(11, 99), "c": draw.randint(11, 99)}


def chat(draw: random.Random) -> dict:
    """A bare sum with the calls that solve it. It teaches the notation, and no story."""
    from transformers.utils import get_json_schema

    (a, b, c), (first, second) = numbers(draw).values(), draw.choices("+-*", k=2)
    messages = [{"role": "user", "content": f"Take {a} {first} {b}, and then {second} {c}. What is it?"}]
    for operator, other in (first, b), (second, c):
        call = {"name": "calculate", "arguments": {"a": a, "operator": operator, "b": other}}
        a = int(calculate(a, operator, other))
        messages.append({"role": "assistant", "tool_calls": [{"type": "function", "function": call}]})
        messages.append({"role": "tool", "content": str(a)})
    messages.append({"role": "assistant", "content": f"It is {a}."})
    return {"messages": messages, "tools": [get_json_schema(calculate)]}


def problem(draw: random.Random) -> dict:
    """A story and its answer, with no calls."""
    (story, (first, second)), given = draw.choice([*STORIES.items()]), numbers(draw)
    answer = OPERATORS[second](OPERATORS[first](given["a"], given["b"]), given["c"])
    return {"prompt": [{"role": "user", "content": story.format(**given)}], "answer": str(answer)}


if __name__ == "__main__":
    for name, make, count in ("chats", chat, 100), ("problems", problem, 400):
        draw = random.Random(0)
        lines = (json.dumps(make(draw)) + "\n" for _ in range(count))
        Path(f"calculator-{name}.jsonl").write_text("".join(lines), encoding="utf-8")
