"""Rewards for sampled answers: the built-in scores, and the user's functions with TRL's signature."""

import json
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from copy import deepcopy
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator

from looptrain.batching.plan import Step
from looptrain.config.fields import NameOrCallable, check_function_name, short_name
from looptrain.config.schema import Config
from looptrain.data.example import Example
from looptrain.data.formats.records import Message
from looptrain.data.formats.row_kinds import as_answer_text
from looptrain.data.prepare import PreparedData
from looptrain.data.read.cells import excerpt
from looptrain.errors import InputError
from looptrain.rollouts.agent import seeded
from looptrain.rollouts.episodes import as_lines, with_task
from looptrain.rollouts.tools import Toolbox, Worker
from looptrain.runs.folder import RunFolder
from looptrain.scoring.judge import Case, Judge
from looptrain.scoring.scores import SCORERS, Answer, conclusion, value_in
from looptrain.terminal import warn, with_progress
from looptrain.user_code import UserFunction, accepted, load_function, shown_name

_WITHOUT_REFERENCE = ("valid_json", "stops", "judge")
REWARDS = ("final_number", "exact_match", "accuracy", "token_f1", "fields", "tool_call", *_WITHOUT_REFERENCE)
_LARGEST = 1e12  # the limit for a reward or its weight; far larger ones overflow the variance
_WANTED = f"None or a number from -{_LARGEST:g} to {_LARGEST:g}"


def _checked_names(rewards: list[str]) -> list[str]:
    for reward in rewards:
        if ":" not in reward and reward not in REWARDS:
            raise ValueError(f'name one of {", ".join(REWARDS)}, or your own as "file.py:function"')
    names = [short_name(check_function_name(each) if ":" in each else each) for each in rewards]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two rewards are named {repeated[0]}: rename one (a lambda is named custom)")
    return rewards


RewardNames = Annotated[list[NameOrCallable], AfterValidator(_checked_names)]


class Rewarded(NamedTuple):
    totals: list[float | None]  # for each answer, the weighted sum of its rewards; None if none applies
    parts: dict[str, list[float | None]]  # each reward by its name; None where it does not apply
    references: list[str | None]
    metrics: dict[str, float]  # what the functions asked to have logged


Judged = tuple[list[Example], Rewarded]  # some samples, and their rewards


def joined(several: Sequence[Judged]) -> Judged:
    """Several lists of samples as one, with their rewards."""
    parts = [rewarded for _, rewarded in several]
    logged = dict.fromkeys(name for each in parts for name in each.metrics)
    return [each for samples, _ in several for each in samples], Rewarded(
        [total for each in parts for total in each.totals],
        {name: [value for each in parts for value in each.parts[name]] for name in parts[0].parts},
        [reference for each in parts for reference in each.references],
        {name: fmean(each.metrics[name] for each in parts if name in each.metrics) for name in logged},
    )


class Played(NamedTuple):
    """What a sample that is an episode has in its extras, as `played`."""

    task: str  # what the environment added to the prompt
    messages: list[Message]  # those after the prompt
    examples: list[Example]  # to train on
    calls: int
    failures: int
    tool_seconds: float


class Rewards:
    """A run's rewards, with their weights. Calling it judges a step's sampled answers."""

    def __init__(
        self,
        names: list[str],
        weights: list[float] | None,
        data: PreparedData,
        toolbox: Toolbox | None = None,
        judge: Judge | None = None,
    ) -> None:
        self._data, self._judge, self._has_warned = data, judge, False
        self._weights = dict(zip(map(short_name, names), weights or [1.0] * len(names), strict=True))
        if not all(map(_is_in_range, self._weights.values())):
            raise InputError(f"method.reward_weights: write numbers from -{_LARGEST:g} to {_LARGEST:g}.")
        # Rewards and tools from one file share its state, such as a loaded judge.
        modules: dict[str, ModuleType] = toolbox.modules if toolbox else {}
        self._functions = {
            short_name(each): load_function(each, "method.rewards", modules) for each in names if ":" in each
        }
        self._environments_own = None  # the name of the reward that `get_reward` gives
        if toolbox and hasattr(toolbox.environment_class, "get_reward"):
            self._environments_own = name = toolbox.environment_class.__name__
            if name in self._weights:
                raise InputError(
                    f"method.rewards: the environment's own reward is named {name}. Rename yours."
                )
            self._weights[name] = 1.0
        if not self._weights:
            raise InputError("grpo needs method.rewards, or an environment that has get_reward(self).")

    @property
    def digests(self) -> dict[str, str]:
        """A hash for each reward, so that a resume can report a change."""
        code = {name: function.digest for name, function in self._functions.items()}
        code |= {"judge": self._judge.digest} if self._judge else {}
        return {name: f"{weight} {code.get(name, 'built in')}" for name, weight in self._weights.items()}

    def refuse_unusable(self) -> None:
        """Refuse a row whose reference a built-in reward cannot judge, and tools that no reward looks at."""
        for name, weight in self._weights.items():
            if weight and name not in (*self._functions, self._environments_own, *_WITHOUT_REFERENCE):
                self._refuse_unjudgeable(name)
        with_tools = [each.config.path for each in self._data.loaded if each.store.summary.counts.tools]
        if with_tools and "tool_call" not in self._weights and self._data.tools is None:
            raise InputError(
                f"{with_tools[0]}: its rows have tools, and none would run, so an answer would end at its "
                "first call. To run them, name your functions in method.tools. To reward the calls "
                'themselves, add "tool_call" to method.rewards, with a weight of 0 if a function of yours '
                'judges them. To hide the tools, add tools = "" to data.columns.'
            )

    def _refuse_unjudgeable(self, name: str) -> None:
        judged, unjudged = 0, []
        for source, store, positions in (*self._data.train.parts, *self._data.eval.parts):
            config = next(each.config for each in self._data.loaded if each.store is store)
            for position in with_progress(positions, "Reading references", lambda: None):
                example = store.read(position, source)[-1]
                reference = row_of(example).get("answer")
                if _built_in(name, "", reference, True) is not None:
                    judged += 1
                elif config.bad_rows != "skip":
                    unjudged.append((f"{config.path}, row {example.row}", reference))
        if not judged:
            first = self._data.train.examples(0)[-1]
            row = row_of(first)
            columns = ", ".join(excerpt(column, 30) for column in list(row.get("columns", ()))[:30])
            raise InputError(
                f"method.rewards: {name} needs an answer of its kind to compare with, and found none "
                f"({self._place(first)} has {_shown(row.get('answer'))}). Choose another reward, or name the "
                f'answers\' column with data.columns = {{ completion = "NAME" }}, from: {columns}.'
            )
        if unjudged:
            place, reference = unjudged[0]
            raise InputError(
                f"{place} has {_shown(reference)}, so {name} cannot judge an answer to it. Affected rows: "
                f"{len(unjudged):,}. Correct them, or to leave them without this reward, set "
                'data.bad_rows = "skip".'
            )

    def __call__(self, samples: Sequence[Example], step: Step, total_steps: int = 0) -> Rewarded:
        """The extras of an agent's sample have `played`, and its `environment` or None."""
        rows = list(map(row_of, samples))
        metrics: dict[str, float] = {}
        parts: dict[str, list[float | None]] = {}
        for name in self._weights:
            if name == self._environments_own:  # they run side by side
                started = [Worker().submit(each.extras["environment"].reward) for each in samples]
                parts[name] = [self._of_environment(*each) for each in zip(samples, started, strict=True)]
                continue
            if name == "judge" and self._judge:
                parts[name] = self._grades(samples)
                metrics["judge_unreadable"] = parts[name].count(None) / len(samples)
                continue
            if function := self._functions.get(name):
                # Seeded from the step and its answers, so that a random reward is the same after a resume.
                with seeded(zlib.crc32(f"{name} {step.number}".encode() + samples[0].input_ids.tobytes())):
                    extras = _trainer_arguments(step, total_steps, metrics)
                    parts[name] = self._call_users(function, samples, extras)
                continue
            parts[name] = [
                _built_in(
                    name, self._whole_answer(name, each, row), row.get("answer"), each.extras["stopped"]
                )
                for each, row in zip(samples, rows, strict=True)
            ]
        totals = [self._total(values) for values in zip(*parts.values(), strict=True)]
        if self._judge:  # the other rewards' sum would rank it below its group
            totals = [
                None if grade is None else each for each, grade in zip(totals, parts["judge"], strict=True)
            ]
        return Rewarded(totals, parts, [row.get("answer") for row in rows], metrics)

    def _grades(self, samples: Sequence[Example]) -> list[float | None]:
        """The judge's scores. A truncated answer or unfinished reasoning earns 0, and is not sent."""
        assert self._judge
        cases = {}
        for at, (sample, row) in enumerate(zip(samples, map(row_of, samples), strict=True)):
            text, played = self._whole_answer("judge", sample, row), sample.extras.get("played")
            if sample.extras["stopped"] and not _is_thinking(text):
                tokens = sample.input_ids[: sample.first_target].tolist()
                prompt = self._data.tokenizer.decode(tokens, skip_special_tokens=True)
                turns = [each | {"reasoning_content": ""} for each in played.messages] if played else []
                cases[at] = Case(
                    prompt, as_lines(turns) or conclusion(text), conclusion(row.get("answer") or "")
                )
        grades = dict(zip(cases, self._judge.grade([*cases.values()]), strict=True))
        if not self._has_warned and (unread := [each for each in grades.values() if each.score is None]):
            self._has_warned = True
            warn(f"answers are left out where the judge gives no grade, as in {excerpt(unread[0].reason)}.")
        return [grades[at].score if at in grades else 0.0 for at in range(len(samples))]

    def _total(self, values: Sequence[float | None]) -> float | None:
        pairs = zip(self._weights.values(), values, strict=True)
        weighted = [weight * value for weight, value in pairs if value is not None]
        return math.fsum(weighted) if weighted else None

    def _sampled_text(self, sample: Example) -> str:
        """An answer's text without its stop token. Other special tokens stay, since <think> may be one."""
        answer = sample.input_ids[sample.first_target : len(sample) - sample.extras["stopped"]]
        return str(self._data.tokenizer.decode(answer.tolist()))

    def _of_environment(self, sample: Example, work: Future[Any]) -> float | None:
        if (error := work.exception()) or not ((value := work.result()) is None or _is_in_range(value)):
            problem = error or f"get_reward returned {value!r:.60}, and not {_WANTED}. Correct it."
            raise InputError(f"{self._place(sample)}: {problem}")
        return None if value is None else float(value)

    def _whole_answer(self, name: str, sample: Example, row: dict[str, Any]) -> str:
        """The answer with any beginning that the prompt gave it, such as an open <think> or a brace."""
        # Of an episode, `tool_call` judges all calls, and the others the last answer.
        if played := sample.extras.get("played"):
            answers = [each for each in played.messages if each["role"] == "assistant"]
            return "".join(map(as_answer_text, answers if name == "tool_call" else answers[-1:]))
        start, prefill, text = sample.first_target, row.get("prefill", ""), self._sampled_text(sample)
        prompt_end = self._data.tokenizer.decode(sample.input_ids[max(start - 10, 0) : start].tolist())
        if prompt_end.rstrip().endswith("<think>") or _is_thinking(prefill):
            return f"<think>{text}"
        return prefill + text if name in ("valid_json", "tool_call") else text

    def _arguments(self, samples: Sequence[Example]) -> dict[str, list[Any]]:
        """A reward's arguments, as new lists that it may edit. A chat prompt gets its answer as messages."""
        rows = list(map(row_of, samples))
        prompts = [
            row.get("prompt") or self._data.tokenizer.decode(each.input_ids[: each.first_target].tolist())
            for row, each in zip(rows, samples, strict=True)
        ]
        completions: list[Any] = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, map(self._sampled_text, samples), strict=True)
        ]
        for at, sample in enumerate(samples):
            if (played := sample.extras.get("played")) and isinstance(prompts[at], str):
                prompts[at] += played.task
            elif played:
                begun = prompts[at][-1:] if rows[at].get("prefill") else []
                prompts[at] = with_task(prompts[at][: len(prompts[at]) - len(begun)], played.task) + begun
                first, *_ = completions[at] = deepcopy(played.messages)
                first["content"] = first["content"].removeprefix(rows[at].get("prefill", ""))
        ids = [each.input_ids[each.first_target :].tolist() for each in samples]
        names = dict.fromkeys(name for row in rows for name in row.get("columns", ()))
        columns = {name: [row.get("columns", {}).get(name) for row in rows] for name in names}
        if samples[0].extras.get("environment"):
            columns["environments"] = [each.extras["environment"].object for each in samples]
        return columns | {"prompts": prompts, "completions": completions, "completion_ids": ids}

    def _call_users(
        self, function: UserFunction, samples: Sequence[Example], extras: dict[str, Any]
    ) -> list[float | None]:
        def refusal(problem: str, at: Sequence[Example]) -> InputError:
            places = list(dict.fromkeys(map(self._place, at)))
            return InputError(
                f"method.rewards: on {'; '.join(places[:3])}{' and others' if len(places) > 3 else ''}, "
                f"{shown_name(function.name)} {problem}. Correct it, and run the same command again."
            )

        def fails_alone(sample: Example) -> bool:
            try:
                _call(function, self._arguments([sample]) | extras)
            except (Exception, SystemExit):
                return True
            return False

        try:
            values = _call(function, self._arguments(samples) | extras)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            failing = next(filter(fails_alone, samples), None)
            raise refusal(f"raised {function.explain(error)}", [failing] if failing else samples) from None
        if not isinstance(values, list) or len(values) != len(samples):
            found = f"{len(values)} values" if isinstance(values, list) else f"{values!r:.60}"
            raise refusal(
                f"returned {found}, and not a list with one for each of {len(samples)} answers", samples
            )
        for sample, value in zip(samples, values, strict=True):
            if value is not None and not _is_in_range(value):
                raise refusal(f"returned {value!r:.60}, and not {_WANTED}", [sample])
        return [None if value is None else float(value) for value in values]

    def _place(self, example: Example) -> str:
        return place_of(example, self._data)


def judge_of(config: Config) -> Judge | None:
    """The run's judge, if a score or a reward uses it."""
    if config.judge and config.uses_judge:
        return Judge(config.judge, RunFolder(Path(config.train.output_dir).expanduser()).grades)
    return None


def place_of(example: Example, data: PreparedData) -> str:
    return f"{data.sources[example.source]}, row {example.row}"


def row_of(example: Example) -> dict[str, Any]:
    """An example's `prompt`, `prefill`, `answer` and `columns`, as far as its row has them."""
    return dict(json.loads(example.row_json or "{}"))


def reference_of(example: Example, rewards: Sequence[str]) -> dict[str, str | None]:
    """A row's reference, and with `final_number` the value that is read in it."""
    reference = row_of(example).get("answer")
    if "final_number" not in rewards:
        return {"reference": reference}
    value = value_in(reference or "")
    return {"reference": reference, "final_number": str(value) if value else None}


def _built_in(name: str, text: str, reference: str | None, stopped: bool) -> float | None:
    if name in _WITHOUT_REFERENCE:
        reference = "{}"
    elif reference is None:
        return None
    if not stopped or (name != "stops" and _is_thinking(text)):
        text = ""  # a truncated answer or unfinished reasoning earns nothing
    value = SCORERS[name](Answer(text, reference, stopped))
    if value is None and name == "tool_call":  # rightly making no call must score higher than making one
        return float(bool(text.strip()))
    return None if value is None else float(stopped and value)


def _is_thinking(text: str) -> bool:
    return text.rfind("<think>") > text.rfind("</think>")


def _shown(reference: str | None) -> str:
    return f"the reference {excerpt(reference)}" if reference else "no reference"


def _trainer_arguments(step: Step, total_steps: int, metrics: dict[str, float]) -> dict[str, Any]:
    """The keywords that TRL's trainer gives a reward. What it logs is added to `metrics`."""
    from transformers import TrainerState

    return {
        "trainer_state": TrainerState(
            global_step=max(step.number - 1, 0), max_steps=total_steps, epoch=step.epoch
        ),
        "log_metric": lambda key, value: metrics.update({str(key): float(value)}),
        "log_extra": lambda *_, **__: None,
    }


def _call(function: UserFunction, arguments: dict[str, Any]) -> Any:
    """Call a reward with only those keywords that it takes."""
    values = function(**accepted(function.function, arguments))
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str | Mapping) else values


def _is_in_range(value: Any) -> bool:
    try:
        return not isinstance(value, str | bytes) and abs(float(value)) <= _LARGEST
    except (TypeError, ValueError, OverflowError):
        return False
