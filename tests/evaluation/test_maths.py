"""`final_number`: which value a text gives, and when two values are the same."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest

from looptrain.scoring import maths
from looptrain.scoring.scores import SCORERS, Answer

# Each line spells one value, and no two lines have the same.
SPELLINGS = [
    ["3/7", r"\frac{3}{7}", r"The share is $\dfrac{6}{14}$.", "So 3/7 of them are red.", "0.428571"],
    ["5/7", r"\boxed{\frac57}", r"It is \(\frac{5}{7}\) of the 2 nets.\boxed{5/7}"],
    ["0.5", r"\frac{1}{2}", "½", ".50", "That makes 1/2."],
    ["3 1/2", "3½", "3.5", r"3\frac{1}{2}", "We need 3 1/2 cups."],
    ["4.5e33", r"4.5 \times 10^{33}", "About 4.5 x 10^33 atoms.", "4.5×10³³"],
    ["9e33", "9E+33"],
    ["1e-9", "10^{-9}", "0.000000001"],
    ["2e-9", r"\frac{2}{10^9}"],
    ["2^{-100}"],
    ["2^{-101}"],
    ["1024", "2^10", "It is 2**10 bytes.", "1,024", r"\boxed{1{,}024}", r"1,\!024", "1 024"],
    [
        "12",
        r"\boxed{12} cm^2",
        "The area is 12 cm².",
        r"\boxed{12\text{ cm}^2}",
        "3 * 4 = 12",
        "12 square feet",
    ],
    [
        "42",
        "<answer>42</answer> in 3 steps",
        "The answer is 42 in 3 steps.",
        "**42**",
        "The answer is 42!",
        "Answer: 42\nSee step 3.",
    ],
    ["-3", "答案是-3", "It fell to −3 °C.", "It is -$3", "x = -3", "结果为-3度"],
    ["3", "#### 1. Add them\nThat gives 3 in CO2.", "Answer: Ann has 2 and gets 1, so she has 3."],
    [
        "1200000",
        "$1,200,000.00",
        "1.2 million",
        "It costs $5 or $1.2 million in all.",
        "6 * 2\n#### 1,200,000",
    ],
    ["1.2 billion", "1.2 Billion"],
    ["25%", r"\boxed{25\%}", "It rose by 25 percent.", "0.25", "1/4"],
    ["0.25%"],
    [r"2\sqrt{2}", r"\sqrt{8}", "The side is 2√2 m.", r"So $d = 2\sqrt2$, where $d$ is the diagonal."],
    [r"1+\sqrt{2}", r"We get 1 + \sqrt{2} in the end."],
    [r"\sqrt{2}"],
    [r"3\pi", "It is 3π."],
    [r"90^\circ", "It is 90 degrees."],
    ["(1, 2)", r"\left(1,2\right)", "They meet at (1, 2)."],
    ["(2, 1)"],
    ["1,-2", "-2, 1"],
    ["1,000/3", r"\frac{1000}{3}"],
    ["x^2+1", r"\boxed{1 + x^2}", "It is x^2 + 1."],
    ["2c"],
    ["2d"],
    ["7 kg", "It weighs 7kg.", r"7\,\mathrm{kg}"],
    ["7 g"],
    [r"\text{east}", r"\boxed{east}"],
    [r"\begin{pmatrix} 1 \\ 8 \end{pmatrix}", "\\boxed{\\begin{pmatrix} 1 \\\\\n 8 \\end{pmatrix}}"],
    ["4, 6", r"$\boxed{6}$ or $\boxed{4}$", r"\boxed{4 \text{ and } 6}"],
]


def judged(text, reference):
    return SCORERS["final_number"](Answer(text, reference, True))


@pytest.mark.parametrize("spellings", SPELLINGS, ids=lambda spellings: spellings[0])
def test_every_spelling_of_a_value_matches_every_other(spellings):
    assert [(a, b) for a in spellings for b in spellings if judged(a, b) is not True] == []


def test_no_value_matches_another():
    pairs = [(first[0], second[-1]) for first, second in combinations(SPELLINGS, 2)]
    assert [pair for pair in pairs if judged(*pair) is not False] == []


@pytest.mark.parametrize(
    ("text", "reference", "verdict"),
    [
        ("It is 60%.", "60", True),
        ("7 kg", "7", True),
        ("3", "5/7", False),
        ("1 + 3", "4", False),
        ("What is 1 + 3?", "3", False),
        (r"\boxed{2 \times 3}", "6", False),
        (r"\boxed{4", "4", False),
        ("0.33", "1/3", False),
        ("10000000000000000001", "10000000000000000000", False),
        ("Answer:\n20 - 3 - 4 = 13\n13 * 2 = 26\nHe earns $26.", "26", True),
        ("Answer: 26 dollars for 13 nets", "26", True),
        ("Answer: 26 dollars for 13 nets", "13", False),
        ("What is 96 / 12?", "8", False),
        ("96 / 12", "8", False),
        ("It is 8. Shall I try 9?", "8", True),
        ("4 feet 2 inches", "7 feet 2 inches", False),
        (r"\boxed{3 \text{ hours } 10 \text{ minutes}}", "2 hours 10 minutes", False),
        (r"\boxed{2 \text{ hours } 10 \text{ minutes}}", "2 hours and 10 minutes", True),
        (r"\boxed{6 \text{ hours}}", "6 minutes", False),
        ("6 min", "6 minutes", True),
        (r"\boxed{1:2}", "10:20", False),
        ("It leaves at 09:20.", "9:20", True),
        (r"\boxed{110_3}", "110_2", False),
        (r"\boxed{110_{2}}", "110_2", True),
        ("Paris", "Paris", None),
        ("1", r"\frac{1}{", None),
        ("2024-05-01", "2024-01-05", None),
    ],
)
def test_shares_units_undone_sums_and_unreadable_references(text, reference, verdict):
    assert judged(text, reference) is verdict


@pytest.mark.oldest
def test_a_hostile_answer_is_wrong_in_any_thread_and_the_next_is_judged():
    before = signal.getsignal(signal.SIGALRM)
    with ThreadPoolExecutor(1) as pool:
        verdicts = [pool.submit(judged, each, "8") for each in (r"\boxed{9^{9^{9^9}}}", "16/2")]
        assert [each.result(120) for each in verdicts] == [False, True]
    assert signal.getsignal(signal.SIGALRM) is before


@pytest.mark.parametrize(
    "piece", ["1", "1,", "1+", "1 m", "$a", r"\(", r"\boxed{", "{", "answer is ", " ", "a^"]
)
def test_a_long_repetition_is_read_quickly(piece):
    started = time.process_time()
    for count in 100, 50_000:
        maths.final_value(piece * count + "!")
    assert time.process_time() - started < 2


def test_gsm8k_needs_no_library(shared_data, monkeypatch):
    monkeypatch.delattr(maths, "are_equal")
    for line in (shared_data / "gsm8k_test.jsonl").read_text(encoding="utf-8").splitlines():
        reference = json.loads(line)["answer"]
        number = int(reference.rpartition("####")[2].replace(",", ""))
        answers = reference, f"So it is {number}.", f"So it is {number + 1}.", f"{number}1", f"{-number - 1}"
        assert [judged(each, reference) for each in answers] == [True, True, False, False, False], reference
