"""Finding the value that a text gives as its answer, and comparing two values.

Plain numbers are compared here, exactly. Anything else goes to math-verify as LaTeX. Its own search of a text
is not used, since that misses tags and some minus signs, and takes a unit's exponent for the answer.

The library runs in a process that ends itself if a formula takes too long. Its own time limit is a signal
handler, which works only in the main thread and cannot interrupt a long call into C, as 9^9^9^9 makes.
"""

import atexit
import faulthandler
import json
import re
import signal
import subprocess
import sys
import unicodedata
from contextlib import suppress
from decimal import Decimal
from functools import cache, lru_cache
from threading import Lock
from typing import Any, NamedTuple

from looptrain.errors import LooptrainError

_LONGEST_VALUE, _LONGEST_SEARCH = 500, 4000  # characters

# For math-verify's process.
_SECONDS = 2  # CPU time, so that a busy machine changes no reward
_TOLERANCE = 1e-5
_START = f"import json, sys; sys.path[:] = json.loads(input()); import {__name__} as m; m.serve()"
_lock = Lock()

_SCALES = {"%": -2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE = rf"(?:{'|'.join(_SCALES)})"
_UNIT = r"(?:[mck]?m|[mk]?g|m?s|ml|mph|min|h|ft|lb|oz)(?![A-Za-z])"
_SYMBOLS = {"second": "s", "minute": "min", "hour": "h", "day": "d", "week": "wk", "year": "yr"}
_SYMBOLS |= {"gram": "g", "kilogram": "kg", "meter": "m", "metre": "m", "mile": "mi", "feet": "ft"}
_MEASURES = "feet|foot|ft|inch|hour|hr|minute|min|second|pound|lb|ounce|oz|year|month"
_MEASURE = rf" ?(?:\\text\{{ ?)?(?:{_MEASURES})e?s?\b ?\}}?"
_DIGITS = r"(?:\d{1,3}(?:(?:,\d{3})+|(?: \d{3})+)(?!\d)(?:\.\d+)?|\d*\.\d+|\d+)"
_PLAIN = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<digits>{_DIGITS})"
    r"(?:[eE](?P<power>[-+]?\d{1,6})| ?(?:[x*]|\\times|\\cdot) ?10\^\{(?P<of_ten>[-+]?\d{1,6})\})?"
    rf" ?(?P<scale>{_SCALE})?"
)
_SPELLINGS: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"[−–]": "-",
        r"[÷⁄]": "/",
        r"[×·]": r"\\times ",
        r"π|(?<![A-Za-z\\])pi\b": r"\\pi ",
        r"(?:√|(?<![A-Za-z\\])sqrt) ?(?:\(([^()]*)\)|(\d+))": r"\\sqrt{\1\2}",
        r"(?<=\d)\*\*(?=-?\d)": "^",
        r"\*\*|`|\\!|\\displaystyle|\\\$|[€£¥₹]|\^\{?\\circ\}?|°[CF]?|(?<=\d)(?:st|nd|rd|th)\b": "",
        r"\^([-+]?\d+(?:\.\d+)?)": r"^{\1}",
        r"\{,\}": ",",
        r"\\%|\bper ?cent\b": "%",
        r"\b(?:Thousand|[MB]illion|Trillion)\b": lambda word: word[0].lower(),
        r"(?:(?<!\\)\\[ ,;]|[ \t~])+": " ",
        rf"(?<![\d.])(\d+){_MEASURE} ?(?:and )?(\d+){_MEASURE}": r"(\1, \2)",  # as in 5 feet 3 inches
        r"(?<![\d/.])(\d+) (\d+)/(\d+)": r"\1\\frac{\2}{\3}",
    }.items()
]
_CLOCK = re.compile(r"\d\d?:[0-5]\d")
_IN_BASE = re.compile(r"(\d[\dA-F]*)_\{?(\d+)\}?")
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()]|and|or)*")
_MARKER = re.compile(
    r"(?i)(?:####|(?P<label>answer ?:)|(?P<says>answer is|答案[是为]) ?:?)\s*+(?=(?P<rest>.{0,500}))"
)
_SENTENCE_END = re.compile(r"[.!](?: |$)|。")
_TEXT = r"\\(?:text[a-z]*|mathrm|mbox) ?\{([^{}]*)\}"
_WITH_UNITS = re.compile(
    rf"(?P<value>.*?(?:[\d}})%]|\\pi)(?: {_SCALE})?)"
    rf"(?P<units>(?: ?{_UNIT}| [A-Za-z]{{2,}}+|[\u3040-\u9fff])(?:[ /A-Za-z\u3040-\u9fff]|\^\{{-?\d\}})*+)"
)
# Two or three letters may be variables, unless a word or a number follows them or they end a sentence.
_PROSE = re.compile(
    r"[^ -~]|[A-Za-z]:|[?#]|(?<![\\A-Za-z])(?!and\b|or\b)"
    r"(?:[A-Za-z]{4}|[A-Za-z]{2,3}[ .,!]+[\w(\\]|[A-Za-z]{2,3}$(?<=[ .]...))"
)
_ARITHMETIC = re.compile(
    rf"[-( ]*+{_DIGITS}(?:[ )]*+(?:[-+*]|\\times|\\cdot|x(?= ?\d))[-( ]*+{_DIGITS})++[ )]*+"
)

_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_TERM = (
    rf"(?:{_DIGITS}(?:[eE][-+]?\d+|[a-z](?![A-Za-z]))?"
    rf"|\\(?:[dt]?frac|sqrt(?:\[\d\])?|binom)(?:{_GROUP})+|\\pi ?"
    rf"|[a-z](?= ?[-+] \d|\^\S+ [-+] ))(?:\^{_GROUP})*"
)
_OPERATOR = r"(?: ?(?:[+*/]|\\times|\\cdot) ?-?| [-x] |[,:](?=\d)|-?(?=\\))"
# A value inside prose: LaTeX between its delimiters, a pair in brackets, or bare terms and operators.
_IN_PROSE = re.compile(
    r"\$\$(?P<display>[^$]+)\$\$|\\[(\[](?P<bracketed>(?:(?!\\[(\[]).)+?)\\[)\]]"
    r"|(?<!\d)\$(?P<inline>[^\s$](?:[^$\n]*[^\s$])?) ?\$(?!\d)"
    r"|(?P<pair>[(\[]-?[\d./]+(?:, -?[\d./]+)+[)\]])"
    rf"|(?P<bare>(?:(?<![A-Za-z\d)])-\$?)?{_TERM}(?:{_OPERATOR}{_TERM})*+(?: ?{_SCALE})?(?: ?{_UNIT})?)"
    r"|\^\{[^{}]*\}|\\?[A-Za-z]+\d*",  # a word or a unit, whose digits are no value
    re.DOTALL,
)


class Value(NamedTuple):
    text: str  # a plain number, or LaTeX
    unit: str = ""  # only a common symbol, such as kg

    def __str__(self) -> str:
        return f"{self.text} {self.unit}".strip()


def final_value(text: str) -> Value | None:
    """What is in <answer> tags or a box, or follows a mark such as ####, or else the last value."""
    if "</answer>" in text:
        text = text.rpartition("</answer>")[0].rpartition("<answer>")[2]
    if (boxed := _last_box(text)) is not None:
        boxed = _respelt(boxed[:_LONGEST_SEARCH])
        return _last_value(boxed) if re.search(r"\d", boxed) else Value(boxed) if boxed else None
    text = _respelt(text[-_LONGEST_SEARCH:])
    for marker in reversed(list(_MARKER.finditer(text))):
        said = _SENTENCE_END.split(marker["rest"])[0] if marker["says"] else marker["rest"]
        goes_on = re.search(r"\d", text[marker.end("rest") :])
        if goes_on and marker["label"] and "=" in said:
            continue  # the working begins here
        if formula := _formula(said.rstrip("! ")):  # a final ! is not a factorial here
            return _value(formula)
        is_final = marker["says"] or (marker["label"] and not goes_on)
        opening = _IN_PROSE.match(said.removeprefix("$")) if is_final and "=" not in said else None
        if opening and (formula := _formula_of(_IN_PROSE.match(said) or opening)):
            return _value(formula)
    sentences = re.split(r"(?<=[.!?])\s|\n", text)
    return _last_value(
        " ".join(each for each in sentences if not each.endswith("?")) if "?" in text else text
    )


def is_judgeable(reference: Value) -> bool:
    return bool(_PLAIN.fullmatch(reference.text)) or are_equal(reference.text, reference.text)


def is_same(answer: Value, reference: Value) -> bool:
    """Compare two values. Units count only if both have one, and 50% equals both 0.5 and 50."""
    if answer.unit and reference.unit and answer.unit != reference.unit:
        return False
    if _CLOCK.fullmatch(reference.text):  # math-verify would read a time as a ratio
        return answer.text.lstrip("0") == reference.text.lstrip("0")
    if in_base := _IN_BASE.fullmatch(reference.text):  # the library would drop the base
        return re.sub("[{}]", "", answer.text) in (in_base[1], f"{in_base[1]}_{in_base[2]}")
    ours, theirs = _PLAIN.fullmatch(answer.text), _PLAIN.fullmatch(reference.text)
    if ours and theirs:
        is_one_a_share = {ours["scale"], theirs["scale"]} == {"%", None}
        return _number(ours) == _number(theirs) or (
            is_one_a_share and _number(ours, scaled=False) == _number(theirs, scaled=False)
        )
    return are_equal(_as_latex(answer.text), _as_latex(reference.text))


def _number(plain: re.Match[str], scaled: bool = True) -> Decimal:
    power = int(plain["power"] or plain["of_ten"] or 0) + (_SCALES.get(plain["scale"], 0) if scaled else 0)
    return Decimal(f"{plain['sign']}{re.sub('[, ]', '', plain['digits'])}e{power}")


def _as_latex(text: str) -> str:
    if not (plain := _PLAIN.fullmatch(text)):
        # Outside brackets, a comma before three digits separates thousands.
        return text if re.search(r"[(\[]|\\\{", text) else re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    number = _number(plain)
    return f"{number:f}" if abs(number.adjusted()) < _LONGEST_VALUE else text


def _respelt(text: str) -> str:
    """The text with one spelling for each sign, and without currencies, degrees and emphasis."""
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", lambda raised: f"^{raised[0]}", text)
    text = unicodedata.normalize("NFKC", re.sub("(?=[¼-¾⅐-⅞])", " ", text))
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text.strip()


def _last_box(text: str) -> str | None:
    """What the last box holds, or "" if it is never closed. Boxes side by side are a list."""
    contents: list[str] = []
    end = 0
    while box := _BOX.search(text, end):
        if not _BETWEEN_BOXES.fullmatch(text, end, box.start()):
            contents = []
        depth = 1
        for brace in re.finditer(r"\\.|[{}]", text[box.end() : box.end() + _LONGEST_SEARCH]):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                end = box.end() + brace.end()
                contents.append(text[box.end() : end - 1])
                break
        else:
            return ""
    return ", ".join(dict.fromkeys(contents)) if contents else None


def _last_value(text: str) -> Value | None:
    found = (_formula_of(span) for span in reversed(list(_IN_PROSE.finditer(text))))
    formula = _formula(text) or next(filter(None, found), None)
    return _value(formula) if formula else None


def _formula_of(span: re.Match[str]) -> Value | None:
    if not span.lastgroup:
        return None
    inner = span[span.lastgroup]
    return _formula(inner) or (None if inner == span[0] else _last_value(inner.replace("$", "")))


def _formula(text: str) -> Value | None:
    """The whole text as one value, unless it is prose."""
    if "\\begin" in text:
        text = " ".join(text.split())
    text = re.sub(r"\$|(?<!\\)\\[()\[\]]", "", text).strip().removesuffix(".").strip()
    if len(text) > _LONGEST_VALUE or not re.search(r"\d|\\[a-z]|\b[a-z] ?[-+/^=] ?[a-z]\b", text):
        return None
    unit, in_words = "", re.sub(" +", " ", re.sub(_TEXT, r" \1", text)).strip()
    if (measured := _WITH_UNITS.fullmatch(in_words)) and not _PLAIN.fullmatch(in_words):
        symbol = re.match(_UNIT, measured["units"].strip())
        word = measured["units"].split()[0].removesuffix("s")
        text, unit = measured["value"], symbol[0] if symbol else _SYMBOLS.get(word, "")
    elif re.search(r"\d", in_words) and not _PROSE.search(in_words) or _PLAIN.fullmatch(in_words):
        text = in_words
    is_prose = _PROSE.search(re.sub(rf"{_TEXT}|\\(?:begin|end)\{{\w+\}}", "", text))
    return Value(text, unit) if _PLAIN.fullmatch(text) or not is_prose else None


def _value(formula: Value) -> Value | None:
    """Parse a value. Unevaluated arithmetic is refused, or repeating the question would earn a reward."""
    if (division := re.fullmatch(r"(\d+) / ([1-9]\d*)", formula.text)) and not int(division[1]) % int(
        division[2]
    ):
        return None
    worked, _, result = formula.text.rpartition("=")
    if re.fullmatch(r"(?:[^A-Za-z<>]|\\[a-z]+|\b x (?=\d))+", worked) or _ARITHMETIC.fullmatch(
        result.strip()
    ):
        formula = formula._replace(text=result.strip())
    return formula if _PLAIN.fullmatch(formula.text) or not _ARITHMETIC.fullmatch(formula.text) else None


@lru_cache(maxsize=2**16)
def are_equal(answer: str, reference: str) -> bool:
    """Compare with math-verify. The result is False if either cannot be parsed, or the time runs out."""
    with _lock:
        if _process().poll() is not None:
            _end()
        reply = ""
        try:
            reply = _ask(_process(), [answer, reference])
        finally:
            if not reply:  # after a stop too, or its late reply would answer the next question
                _end()
        return reply == "True"


def _ask(process: subprocess.Popen[str], message: list[str]) -> str:
    assert process.stdin and process.stdout
    print(json.dumps(message), file=process.stdin, flush=True)
    return str(process.stdout.readline().strip())


@cache
def _process() -> subprocess.Popen[str]:
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _START],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,  # Ctrl-C is for the main process
    )
    if _ask(process, list(map(str, sys.path))) != "ready":
        raise LooptrainError(
            "final_number needs math-verify, which did not start. To see why, run: "
            f'{sys.executable} -c "import math_verify"'
        )
    return process


@atexit.register
def _end() -> None:
    if _process.cache_info().currsize:
        with suppress(OSError), _process() as process:  # leaving the block closes its pipes, and waits for it
            process.kill()
        _process.cache_clear()


def serve() -> None:
    """The process's work: answer each line, until the main process closes the pipe or dies."""
    if not _compare(r"\frac{1}{2} x + x", "1.5 x"):  # this also loads the parser, which is slow
        return
    print("ready", flush=True)
    for line in sys.stdin:
        if hasattr(signal, "setitimer"):
            signal.setitimer(signal.ITIMER_PROF, _SECONDS)  # with no handler, its signal ends the process
        else:
            faulthandler.dump_traceback_later(5 * _SECONDS, exit=True)
        print(_compare(*json.loads(line)), flush=True)
        faulthandler.cancel_dump_traceback_later()


def _compare(answer: str, reference: str) -> bool:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    # Units are gone already, and the library would take the c of 2c for one.
    reading = LatexNormalizationConfig(malformed_operators=True, nits=True, units=False)
    ours, theirs = (
        parse(
            f"$${each}$$",
            [LatexExtractionConfig(normalization_config=reading)],
            "no_fallback",
            "first_match",
            0,
        )
        for each in (answer, reference)
    )
    if not verify(theirs, ours, timeout_seconds=None):
        return False
    # The library rounds to six decimals, and so finds all tiny numbers equal.
    with suppress(TypeError, AttributeError, ValueError):  # not two numbers
        first, second = (getattr(each[0], "rhs", each[0]).doit().evalf() for each in (ours, theirs))
        return not abs(first - second) > _TOLERANCE * abs(second)
    return True
