"""Evaluating during training: the eval loss, scores, sample answers and the worst rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from looptrain.batching.layout import Layout
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.data.prompting import Task
from looptrain.data.store.split import RowKey
from looptrain.evaluation.answers import (
    Question,
    answer_rows,
    classify_rows,
    last_turn,
    questions,
    rows_to_answer,
)
from looptrain.evaluation.classes import describe_classes
from looptrain.evaluation.forgetting import own_answers, predict_as_base, write_base_predictions
from looptrain.evaluation.measurement import Measurement, measure_loss
from looptrain.evaluation.scorer import Scorer
from looptrain.methods.method import Method, logged_means
from looptrain.model.vision.tower import picture_of
from looptrain.reporting.text import MAJORITY_SHARE
from looptrain.rollouts.sampler import Sampler
from looptrain.runs.folder import RunFolder
from looptrain.runs.history import UNGRADED
from looptrain.runs.result import TrainedFormat
from looptrain.scoring.scores import Answer
from looptrain.storage.images import thumbnail
from looptrain.terminal import say

_WORST_ROWS = 5


@dataclass(frozen=True)
class StepEvaluation:
    metrics: dict[str, Any]  # its line of metrics.jsonl
    samples: list[dict[str, Any]]  # each has a prompt, its reference and the model's answer
    worst_rows: list[dict[str, Any]]


@dataclass(frozen=True)
class Evaluator:
    config: Config
    folder: RunFolder
    data: PreparedData
    method: Method
    sampler: Sampler
    scorer: Scorer
    task: Task
    general_texts: list[Question] | None  # from the file that `eval.forgetting` names

    def __post_init__(self) -> None:
        self.scorer.refuse_same_name(self.method.metric)

    def evaluate(self, step: int, layout: Layout, check_for_stop: Callable[[], None]) -> StepEvaluation:
        """Evaluate without dropout, and store each row's result for the verdict. Call it on every rank.

        `check_for_stop` is called between batches, on every rank.
        """
        settings, data = self.config.eval, self.data
        policy, processes, limit = self.sampler.policy, self.sampler.processes, settings.max_new_tokens
        policy.eval()
        groups = measure_loss(policy, self.method, data.eval, layout, processes, check_for_stop)
        own_samples = [group.sample for group in groups if group.sample][: settings.samples]
        count = max(
            0 if own_samples else settings.samples, 0 if self.scorer.is_empty else settings.score_rows
        )
        rows = self._rows_to_answer(count, step)
        if self.task.labels:
            answers = classify_rows(self.sampler, data, rows, self.task.labels, layout, check_for_stop)
        else:
            answers = answer_rows(self.sampler, data, rows, limit, self.scorer.needs_calls, check_for_stop)
        if step == 0 and settings.forgetting:
            self._record_general_text()
        policy.train()

        metrics = {"step": step} | logged_means("eval", groups, self.method, data.sources)
        metrics |= processes.on_main(lambda: self._scores(answers))
        measured = Measurement.of(groups, self.method, answers, "classes" if self.task.labels else limit)
        if UNGRADED in metrics:  # the verdict counts prompts, whatever their rows' weights
            metrics[UNGRADED] = processes.on_main(lambda: self._ungraded_share(measured))
        if processes.is_main:
            measured.write(self.folder.measurement(step))
        shown = zip(rows[: settings.samples], answers.values(), strict=False)
        samples = own_samples or [
            {
                "prompt": (question := last_turn(data.eval, row)).text(data.tokenizer),
                "images": question.images,
                "reference": answer.reference,
                "answer": answer.text,
                "cut": not answer.stopped,
            }
            for row, answer in shown
        ]
        return StepEvaluation(metrics, list(map(_with_thumbnails, samples)), self._worst_rows(measured))

    def keep_only(self, *steps: int | None) -> None:
        """Delete the stored rows of all other evaluations."""
        kept = [self.folder.measurement(step) for step in steps if step is not None]
        for file in kept[0].parent.glob("step-*.json") if self.sampler.processes.is_main else ():
            if file not in kept:
                file.unlink()

    def _rows_to_answer(self, count: int, step: int) -> list[int]:
        """Answers that are only shown must not cost the run, so a prompt too long for the cache gets none."""
        rows, split = rows_to_answer(self.data, count), self.data.eval
        if not self.scorer.is_empty:
            return rows
        fitting = [row for row in rows if self.sampler.has_memory_for(len(last_turn(split, row).prompt))]
        if (left_out := len(rows) - len(fitting)) and step == 0:
            say(
                f"{left_out} of the {len(rows)} sample prompts get no answer: their cache would be too large."
            )
        return fitting

    def _scores(self, answers: dict[RowKey, Answer]) -> dict[str, float | None]:
        scorer = self.scorer
        scores = {f"eval/{name}": scorer.estimate(name, answers).value for name in scorer.names(answers)}
        if scorer.has_judge and "eval/judge" in scores:
            scores["eval/judge_unreadable"] = len(answers) - scorer.estimate("judge", answers).count
        if scorer.has_classes(answers):
            scores[f"eval/{MAJORITY_SHARE.name}"] = describe_classes([*answers.values()])["commonest_share"]
        return scores

    def _ungraded_share(self, measured: Measurement) -> float:
        prompts = self.scorer.rows.by_prompt(measured.rows)
        graded = sum(any(measured.rows[key].metric_weight for key in keys) for keys in prompts)
        return (len(prompts) - graded) / len(prompts)

    def _worst_rows(self, measured: Measurement) -> list[dict[str, Any]]:
        """The worst eval rows, each with its reference answer, or with the model's if it has none."""
        data, metric, described = self.data, self.method.best_metric, []
        indices = {key[:2]: index for index, key in enumerate(data.eval.row_keys())}
        for source, row in measured.worst_rows(metric)[:_WORST_ROWS]:
            example = data.eval.examples(indices[source, row])[-1]
            text = data.tokenizer.decode(example.input_ids[example.is_target].tolist())
            if not example.targets and (answer := measured.answers.get((source, row, 0))):
                text = answer.text
            value = measured.rows[source, row].mean(metric)
            described.append({"source": data.sources[source], "row": row, metric.name: value, "text": text})
        return described

    def _record_general_text(self) -> None:
        trained = TrainedFormat(self.data.tokenizer, self.data.prompting, self.config)
        prompts = [question.prompt for question in questions(self.data.eval, 8)]
        of_base = predict_as_base(
            self.sampler.policy, self.general_texts or own_answers(self.sampler, trained, prompts)
        )
        if self.sampler.processes.is_main:
            self.folder.general_text.parent.mkdir(exist_ok=True)
            write_base_predictions(self.folder.general_text, of_base)


def _with_thumbnails(sample: dict[str, Any]) -> dict[str, Any]:
    """The sample as samples.jsonl has it, with a small JPEG in Base64 for each image."""
    shown = {key: value for key, value in sample.items() if key != "images"}
    thumbnails = [thumbnail(picture_of(each.image)) for each in sample.get("images", ())]
    return shown | {"images": thumbnails} if thumbnails else shown
