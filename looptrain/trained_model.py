"""A trained run in Python: `load(run)` gives its `predict`, `evaluate` and `export`. The CLI shares this."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, cast

from looptrain.config.load import build_config, with_settings
from looptrain.config.schema import Config, ExportFormat, GgufType, ModelConfig, SourceSettings
from looptrain.data.formats.records import Record
from looptrain.data.prompt_rows import PromptReader, whole_prompt
from looptrain.data.read.row import Row
from looptrain.errors import InputError
from looptrain.evaluation.after_training import EvalOptions, compare_models
from looptrain.evaluation.compared_models import ComparedModel
from looptrain.export.formats import export_run
from looptrain.inference.columns import Columns
from looptrain.inference.predictor import (
    Prediction,
    Predictor,
    classifies,
    decoding_for,
    toolbox_of,
    trained_sources,
)
from looptrain.inference.prompter import conversation, record_in_form, refuse_unfillable_form
from looptrain.methods.build import load_method
from looptrain.reporting.comparison import Comparison, Ranking, RowResult, comparison_text
from looptrain.reporting.report import comparison_html
from looptrain.rollouts.sampling import Sampling
from looptrain.runs.checkpoints.as_result import open_result
from looptrain.runs.stored import StoredRun
from looptrain.runs.trusted_code import require_trusted
from looptrain.runtime.processes import inference_job
from looptrain.storage.files import cache_folder
from looptrain.storage.images import is_image_data
from looptrain.storage.locks import locked_folder
from looptrain.storage.tables import plain_rows, save_rows
from looptrain.terminal import printable, progress, warn
from looptrain.training.eval_data import plain_to_compare, run_to_compare
from looptrain.training.resume_checks import refuse_other_start, refuse_other_teacher

Location = str | os.PathLike[str]


class Evaluation(dict[str, Any]):
    """What `looptrain eval --json` prints. It shows as a table, in a terminal and in a notebook."""

    def __init__(self, comparison: Comparison, row_results: list[RowResult]) -> None:
        super().__init__(comparison)
        self.verdict: str = comparison["verdict"]
        self.row_results = row_results  # as `eval --out` writes them

    def __repr__(self) -> str:
        return printable(comparison_text(cast(Comparison, self)))

    def _repr_html_(self) -> str:
        return comparison_html(cast(Comparison, self))


class TrainedModel:
    """A run's result. Its weights are loaded by the first `predict`, and then stay."""

    def __init__(self, run: StoredRun, trust_code: bool = False) -> None:
        self._opened, self._trust_code = run, trust_code
        self._predictor: Predictor | None = None

    @property
    def _run(self) -> StoredRun:
        """Read again for each use, since a notebook may train in its folder again. A checkpoint is a copy."""
        return self._opened if self._opened.suffix else StoredRun(self._opened.path)

    def __repr__(self) -> str:
        return f"TrainedModel({self._run.name!r})"

    def predict(
        self,
        prompts: Any,
        max_new_tokens: int | None = None,
        *,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
        schema: bool | Mapping[str, Any] | Location | None = None,
        generate: bool = False,
        details: bool = False,
    ) -> Any:
        """A list with each prompt's answer, or one answer for one text or one list of messages.

        A prompt is a text, a list of messages, a PIL image, or a row with the run's columns. A DataFrame or a
        `Dataset` serves as rows. A prompt that cannot be answered gets None, with a warning, and so does
        one whose answer is cut under a `schema`. With `details`, each answer is a dict of the columns that
        `looptrain predict` adds.
        """
        run = self._run
        decoding = decoding_for(run, max_new_tokens, Sampling(temperature, top_k, top_p), seed, schema)
        as_classes = classifies(run, decoding, generate)
        if self._predictor and bool(self._predictor.labels) != as_classes:
            self._predictor = None
        is_one = isinstance(prompts, str) or _is_a_chat(prompts) or is_image_data(prompts)
        prompts = [prompts] if is_one else prompts
        if isinstance(prompts, list | tuple | Iterator):
            prompts = [{"image": each} if is_image_data(each) else each for each in prompts]
        values = list(plain_rows(prompts))
        if not values:
            return []
        records = self._records(run, values)
        predictions: list[Prediction] = []
        with inference_job() as processes:
            predictor = self._predictor = self._predictor or Predictor.load(
                run, processes, toolbox=toolbox_of(run), classifies=as_classes
            )
            predictor.join(processes)
            with progress("Predicting", len(values), " rows") as advance:
                while chunk := list(islice(records, predictor.rows_at_once)):
                    predictions += predictor.predict(chunk, len(predictions), decoding)
                    advance(len(chunk))
            predictor.sampler.budget.release()  # the next cell of a notebook may need the GPU's memory
        columns = Columns.of(predictions, decoding, run.task, as_classes)
        for warning in columns.warnings:
            warn(warning)
        answers = [
            columns.row(each) if details else None if each.is_cut and decoding.schema else each.text
            for each in predictions
        ]
        return answers[0] if is_one else answers

    def _records(self, run: StoredRun, values: list[Any]) -> Iterator[Record]:
        """The records for these prompts. Texts and chats are read as by `chat`, and rows as in training."""
        if run.config.method.has_environment:  # a text may then be empty
            values = [conversation([each], None) if isinstance(each, str) else each for each in values]
        rows = [Row(f"prompt {number}", value) for number, value in enumerate(values, 1)]
        trained = trained_sources(run)
        if all(isinstance(value, dict) for value in values):
            require_trusted(run, "data.transform")
            return (record for _, record in PromptReader(lambda: iter(rows), trained, SourceSettings()))
        prompting = run.prompting
        refuse_unfillable_form(run.config.data, prompting, "Give rows with those columns.")
        if all(source.settings.transform for source in trained):
            warn("the run's transform does not see a text. For that, give rows.")
        return (record_in_form(whole_prompt(row), prompting) for row in rows)

    def evaluate(
        self,
        data: Any = None,
        *,
        scores: Sequence[str | Callable[..., float | None]] | None = None,
        limit: int | None = None,
        max_new_tokens: int | None = None,
        forgetting: bool | Location = True,
        against: "TrainedModel | Location | None" = None,
    ) -> Evaluation:
        """Compare it with its base or another model, on the held-out rows or on `data`: rows or a path."""
        if data is not None:
            data = os.fspath(data if isinstance(data, str | os.PathLike) else save_rows(data))
        general = os.fspath(forgetting) if isinstance(forgetting, str | os.PathLike) else bool(forgetting)
        scores = [scores] if isinstance(scores, str) or callable(scores) else scores
        against = load(against) if isinstance(against, str | os.PathLike) else against
        self._predictor = None  # two models may not fit in memory
        runs = [against._run, self._run] if against else [self._run]
        options = EvalOptions(data, scores, limit, max_new_tokens, general)
        comparison, rows = evaluate_runs(runs, options, self._trust_code)
        return Evaluation(cast(Comparison, comparison), rows)

    def export(
        self,
        format: ExportFormat = "merged",
        out: Location | None = None,
        *,
        gguf_type: GgufType | None = None,
        ollama_name: str | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Write and check an export, and return its folder. `overwrite` may replace another run's."""
        _checked({"export.formats": [format], "export.gguf_type": gguf_type or "Q8_0"})
        run, target = self._run, Path(out).expanduser() if out else None
        # A checkpoint has been copied already, so it can be exported while its run goes on.
        with nullcontext() if run.suffix else locked_folder(run.path):
            return export_run(
                run, format, target, gguf_type=gguf_type, ollama_name=ollama_name, overwrite=overwrite
            )


def load(run: Location, *, trust_code: bool = False) -> TrainedModel:
    """The result of a finished run, or of a checkpoint such as `RUN/checkpoints/step-40`.

    Code that the run names runs only if you have trained with it here, or have once given `trust_code`.
    """
    stored = open_result(run, trust_code)
    stored.require_final()
    return TrainedModel(stored, trust_code)


def evaluate_runs(
    given: Sequence[StoredRun | str], options: EvalOptions, trust_code: bool = False
) -> tuple[Comparison | Ranking, list[RowResult]]:
    """Compare one run with its base, or the second of two with the first, or else rank them.

    A text names a plain model. Also gives each row's result.
    """
    runs = [each for each in given if isinstance(each, StoredRun)]
    if any(count is not None and count < 1 for count in (options.limit, options.max_new_tokens)):
        raise InputError("--limit and --max-new-tokens must be 1 or more.")
    if isinstance(options.forgetting, str) and (len(given), len(runs)) != (1, 1):
        raise InputError("Forgetting is measured against the base. Give --general with one run at a time.")
    if not options.data and any(key.startswith("data.") for key in options.settings):
        raise InputError("Columns, templates and other keys of [data] are for a file. Add --data FILE.")
    for key, flag in {"data.limit": "--limit", "data.split": "--data.eval_split"}.items():
        if key in options.settings:
            raise InputError(f"--{key} is for training rows. Here, use {flag}.")
    for run in runs:
        run.require_final()
        require_trusted(run, "model", "data.transform")
    of_runs = [run_to_compare(run, options) for run in runs]
    lead, remaining = of_runs[-1] if runs else None, iter(of_runs)  # its method measures all
    models = [
        plain_to_compare(ModelConfig(name=each, trust_remote_code=trust_code), lead, options)
        if isinstance(each, str)
        else next(remaining)
        for each in given
    ]
    lead = lead or models[-1]
    config = _config_to_measure_by(lead, options)
    options = replace(options, scores=None if options.scores is None else config.eval.scores)
    config, method = load_method(config)
    if lead.run and config.method.name == lead.run.config.method.name:
        refuse_other_teacher(lead.run.signature, config)
    # A method with a reference is judged against that, unless exactly two models are compared.
    if lead.run and (len(models) == 1 or (len(models) > 2 and method.uses_reference)):
        start = None
        if not config.method.is_supervised:
            refuse_other_start(lead.run.signature, config)
            start = open_result(config.train.init_from, trust_code) if config.train.init_from else None
        models.insert(0, replace(lead, is_base=True, start=start))
    with inference_job() as processes:
        # All models are measured again, so that rounding does not differ between them.
        return processes.with_fp32_fallback(
            lambda: compare_models(models, lead, config, method, options, processes)
        )


def _config_to_measure_by(lead: ComparedModel, options: EvalOptions) -> Config:
    """The lead's config with the flags' scores and judge. Its own code and judge must be trusted."""
    config, settings = lead.config, {k: v for k, v in options.settings.items() if k.startswith("judge.")}
    if options.scores and config.method.row_kind == "prompts":
        raise InputError("This run is measured by its reward. Remove --scores, or add --data FILE.")
    if options.scores is not None:
        settings["eval.scores"] = list(options.scores)
    elif settings and config.method.row_kind != "prompts":
        settings["eval.scores"] = list(dict.fromkeys(["judge", *config.eval.scores]))
    if {"judge.url", "judge.key_variable"} & settings.keys() == {"judge.url"}:  # the run's key is for its own
        settings["judge.key_variable"] = None
    # The judge's replies are kept in this folder.
    settings["train.output_dir"] = str(lead.run.path if lead.run else cache_folder() / "judged")
    config = with_settings(config, settings)
    if lead.run:
        uses_own = {
            "method": config.method.name == lead.run.config.method.name,
            "eval.scores": options.scores is None and config.eval.scores,
            "judge": config.uses_judge and "judge.url" not in settings,
        }
        require_trusted(lead.run, "model", *(key for key, is_used in uses_own.items() if is_used))
    return config


def _is_a_chat(prompts: Any) -> bool:
    is_filled = isinstance(prompts, list) and bool(prompts)
    return is_filled and all(
        isinstance(each, dict) and {"role", "content"} <= each.keys() for each in prompts
    )


def _checked(settings: dict[str, Any]) -> Config:
    """Validate arguments by the schema of the settings that they stand for."""
    return build_config({"model": {"name": "any"}, "data": {"path": "any"}}, settings)
