"""Writes three small synthetic tables into the current folder, for trying the docs' three jobs."""

import csv
import random

draw = random.Random(0)
NAMES = ["Ada", "Bo", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana", "Ivo", "Jun", "Kofi", "Lena"]
ITEMS = ["lamp", "desk", "kettle", "monitor", "chair", "blanket", "notebook", "keyboard", "mug", "rug"]
ORDERS = [
    "Hi, this is {name}. Please send {qty} x {item}.",
    "{name} here. I need the {item}, {qty} of them.",
    "Could you ship {qty} of the {item}? Thanks, {name}",
    "Put me down for the {item}, quantity {qty}.",
    "{name} asked about the {item}, and has not said how many.",
]
TICKETS = {
    "delivery": ["When will my {item} arrive?", "Can the {item} be sent to my office?"],
    "delivery late": ["My {item} is {qty} days late.", "I have waited {qty} days for the {item}."],
    "refund": ["I want my money back for the {item}.", "Can I return the {item} after {qty} days?"],
    "damaged": ["The {item} came broken.", "There is a crack in the {item}."],
    "billing": ["You charged me twice for the {item}.", "The invoice for the {item} is {qty} euros off."],
}
NEXT_STEPS = {
    "delivery": "I will email you the options for its delivery today",
    "delivery late": "I will chase the carrier today",
    "refund": "I will send you a return label today",
    "damaged": "I will send you a new one today",
    "billing": "I will correct the charge today",
}


def values() -> dict[str, str]:
    return {"name": draw.choice(NAMES), "item": draw.choice(ITEMS), "qty": str(draw.randint(2, 40))}


def order() -> dict[str, str]:
    form, row = draw.choice(ORDERS), values()
    return {"text": form.format(**row)} | {key: row[key] if f"{{{key}}}" in form else "" for key in row}


def ticket() -> tuple[str, str, dict[str, str]]:
    label, row = draw.choices(list(TICKETS), weights=[8, 5, 4, 2, 1])[0], values()
    return f"{draw.choice(TICKETS[label])} {{name}}".format(**row), label, row


def reply() -> dict[str, str]:
    text, label, row = ticket()
    answer = f"Dear {row['name']}, thank you for writing about your {row['item']}. {NEXT_STEPS[label]}."
    return {"question": text, "answer": answer}


TABLES = {
    "orders.csv": [order() for _ in range(300)],
    "tickets.csv": [dict(zip(["text", "label"], ticket(), strict=False)) for _ in range(300)],
    "replies.csv": [reply() for _ in range(200)],
}
for name, rows in TABLES.items():
    with open(name, "x", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
