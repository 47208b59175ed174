"""Answering rows with a run's result, a few batches at a time."""

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from looptrain.data.example import without_targets
from looptrain.data.formats.records import ChatRecord, ErrorRecord, Record
from looptrain.data.prompt_rows import TrainedSource
from looptrain.data.render.images import ImageOpener, names_images
from looptrain.data.render.processor import ImageProcessor, load_processor
from looptrain.errors import InputError, NotFiniteError
from looptrain.inference.prompter import Prompt, Prompter
from looptrain.model.architecture import max_positions
from looptrain.model.base import Base
from looptrain.model.image_probes import add_vision, features_for
from looptrain.model.log_probs import LEAST_CLASS_MASS, class_probabilities, inference_layout
from looptrain.rollouts.agent import Agent, Start
from looptrain.rollouts.episodes import Episode, as_lines
from looptrain.rollouts.json_schema import Guide, Schema, read_schema
from looptrain.rollouts.probe import inference_sampler, sampler_that_sees
from looptrain.rollouts.sampler import Sampler
from looptrain.rollouts.sampling import GREEDY, Sampling, Seed
from looptrain.rollouts.tools import AgentSettings, Toolbox
from looptrain.rollouts.turns import TurnFormat
from looptrain.runs.result import load_checked_result, trained_prompts
from looptrain.runs.stored import StoredRun
from looptrain.runs.trusted_code import require_trusted
from looptrain.runtime.device import AUTOMATIC_FP16
from looptrain.runtime.processes import Processes, Value

_PROBED_TOKENS = 256


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int = 512
    sampling: Sampling = GREEDY
    seed: int = 0  # with the row's index, this seeds its sampling
    schema: Schema | None = None

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1 or self.seed < 0:
            raise InputError("--max-new-tokens must be 1 or more, and --seed 0 or more.")


class Prediction(NamedTuple):
    text: str | None  # None for a row that could not be answered
    is_cut: bool = False  # the answer reached the token limit
    problem: str | None = None  # the row's place, and why it has no answer
    episode: str | None = None  # an agent's turns and results
    probabilities: list[float] | None = None  # of the run's classes, in their order
    is_outside_classes: bool = False  # the classes together have under half of the model's probability


@dataclass
class _Loaded:
    sampler: Sampler
    prompter: Prompter
    base: Base


@dataclass
class Predictor:
    run: StoredRun
    processes: Processes
    base_only: bool
    toolbox: Toolbox | None = None
    labels: dict[str, list[int]] = field(default_factory=dict)
    _turns: TurnFormat | None = None
    _guide: tuple[Schema, Guide] | None = None

    @classmethod
    def load(
        cls,
        run: StoredRun,
        processes: Processes,
        base_only: bool = False,
        toolbox: Toolbox | None = None,
        classifies: bool = False,
    ) -> "Predictor":
        """With a toolbox from `toolbox_of`, each answer is an episode. With `classifies`, it is a class."""
        predictor = cls(run, processes, base_only, toolbox, run.task.labels if classifies else {})
        processes.with_fp32_fallback(lambda: predictor._loaded)
        return predictor

    @cached_property
    def _loaded(self) -> _Loaded:
        result = load_checked_result(self.run, self.processes, self.base_only)
        prompts = trained_prompts(self.run)
        takes_tree = "tree packing" not in self.run.summary.fallbacks
        # Labels are scored as a loss is, so those paths must be probed. Any token ids serve for that.
        label = next(iter(self.labels.values()), None)
        sampler = inference_sampler(
            result.model,
            self.processes,
            result.prompting.stop_token_ids,
            takes_tree,
            eval_example=without_targets(prompts[0][-_PROBED_TOKENS:], ()).with_answer(label)
            if label
            else None,
            max_length=max_positions(result.model.config) or 2**31,
        )
        return _Loaded(sampler, Prompter(result, prompts), result.base)

    @cached_property
    def _processor(self) -> ImageProcessor | None:
        """The processor as training had it. It is loaded for the first image."""
        base, prompting = self._loaded.base, self.prompter.prompting
        own = (
            load_processor(base.location, base.options["revision"], "auto") if self.prompter.is_chat else None
        )
        return own and own.with_settings(prompting.image_settings or {})

    @property
    def sampler(self) -> Sampler:
        """The sampler. Do not keep a reference to it, or its model stays in memory after it is replaced."""
        return self._loaded.sampler

    @property
    def prompter(self) -> Prompter:
        return self._loaded.prompter

    @property
    def turns(self) -> TurnFormat:
        if not self._turns:
            # The processor is loaded only once an image has needed it.
            prompter, processor = self.prompter, vars(self).get("_processor")
            variables, added = prompter.prompting.template_kwargs, self.run.config.model.added_tokens
            self._turns = TurnFormat(prompter.tokenizer, variables, added, processor)
        return self._turns

    def join(self, processes: Processes) -> None:
        """Use the loaded model, and its precision, in a later `inference_job`."""
        processes.placement, self.processes = self.processes.placement, processes
        self._loaded.sampler = replace(self.sampler, processes=processes)

    def opened(self, records: Sequence[Record], fetches_urls: bool = False) -> Sequence[Record]:
        """The records with their images opened, so that the prompter can take them."""
        if not any(map(names_images, records)):
            return records
        if not self._processor:
            problem = f"it has an image, and {self.run.name} takes only text"
            return [
                ErrorRecord(problem, place=each.place) if names_images(each) else each for each in records
            ]
        self.prompter.take_images(self._processor)
        self._turns = None
        return list(ImageOpener(self._processor, fetches_urls).opened(records))

    def answer(
        self, prompts: Sequence[Prompt], decoding: Decoding, seeds: Sequence[Seed], **options: Any
    ) -> list[list[int]]:
        """Each prompt's answer. Call it inside `with_fp32_fallback`, on every rank."""
        self.prepare_to_see(prompts)
        tokens, images = [each.tokens for each in prompts], [each.images for each in prompts]
        limit, guide = decoding.max_new_tokens, decoding.schema and self._guide_for(decoding.schema)
        return self.sampler.answer(
            tokens, limit, decoding.sampling, seeds, images=images, guide=guide, **options
        )

    def _guide_for(self, schema: Schema) -> Guide:
        if not (self._guide and self._guide[0] is schema):
            size, stop_ids = self.sampler.policy.vocabulary_size, self.sampler.stop_ids
            self._guide = schema, Guide.of(schema, self.prompter.tokenizer, size, stop_ids)
        return self._guide[1]

    def _classified(self, prompts: Sequence[Prompt]) -> list[Prediction]:
        self.prepare_to_see(prompts)
        policy, names = self.sampler.policy, list(self.labels)
        examples, labels = [without_targets(*each) for each in prompts], list(self.labels.values())
        layout = inference_layout(policy, self.processes)
        probabilities, masses = class_probabilities(policy, examples, labels, layout, self.processes)
        return [
            Prediction(names[each.argmax()], probabilities=each.tolist(), is_outside_classes=is_outside)
            for each, is_outside in zip(probabilities, (masses < LEAST_CLASS_MASS).tolist(), strict=True)
        ]

    def prepare_to_see(self, prompts: Sequence[Prompt]) -> None:
        """Give the model vision, at the first prompt that has an image. Call it on every rank."""
        policy, images = self.sampler.policy, [each.image for own in prompts for each in own.images]
        if images and self._processor and not policy.vision:
            features = features_for(policy, self._loaded.base, self._processor)
            add_vision(policy, features, min(images, key=lambda image: image.tokens), self.processes.any_rank)
            self._loaded.sampler = sampler_that_sees(self.sampler)

    def with_fp32_fallback(self, work: Callable[[], Value]) -> Value:
        """Call `work`, and again in fp32 if the model overflows in fp16. Call it on every rank."""

        def attempt() -> Value:
            try:
                return work()
            except NotFiniteError:
                if self.processes.placement.precision == AUTOMATIC_FP16:
                    vars(self).pop("_loaded", None)
                raise

        return self.processes.with_fp32_fallback(attempt)

    @property
    def rows_at_once(self) -> int:
        config = self.run.config
        if config.method.has_environment:  # no more of those at once than training had
            return config.train.global_batch_size * config.method.answers_per_row
        # A row of many classes takes long, and `predict` can continue only after a whole round.
        return max(self.sampler.prompts_at_once // (len(self.labels) // 16 + 1), self.processes.world_size)

    def predict(
        self, records: Sequence[Record], first_row: int, decoding: Decoding, fetches_urls: bool = False
    ) -> list[Prediction]:
        """Make a prediction for each record. Call it on every rank."""
        prompts, problems = {}, {}
        chats: dict[int, ChatRecord] = {}
        fetches_urls |= any(source.fetch_urls for source in self.run.config.data.all_sources())
        for row, record in enumerate(self.opened(records, fetches_urls), first_row):
            try:
                if self.toolbox:
                    chats[row] = replace(self.prompter.as_chat(record), tools=self.toolbox.schemas)
                prompt = self.prompter.prompt(chats.get(row, record))
                if self.prompter.prompting.needs_images and not prompt.images:
                    raise InputError("it has no image, and every trained prompt had one.")
                longest = max(self.labels.values(), key=len, default=[])
                self.sampler.token_budget(prompt.tokens + longest[:-1], decoding.max_new_tokens)
                prompts[row] = prompt
            except InputError as error:
                problems[row] = f"{record.place}: {error}"

        def answered() -> dict[int, Prediction]:
            if self.toolbox:
                self.prepare_to_see([*prompts.values()])
                return self._played(
                    Agent(self.toolbox, self.turns), {row: chats[row] for row in prompts}, decoding
                )
            if self.labels:
                return dict(zip(prompts, self._classified([*prompts.values()]), strict=True))
            answers = self.answer([*prompts.values()], decoding, [(decoding.seed, row) for row in prompts])
            return dict(zip(prompts, map(self.as_prediction, answers), strict=True))

        predictions = self.with_fp32_fallback(answered)
        predictions |= {row: Prediction(None, problem=problem) for row, problem in problems.items()}
        return [predictions[row] for row in sorted(predictions)]

    def _played(
        self, agent: Agent, chats: dict[int, ChatRecord], decoding: Decoding
    ) -> dict[int, Prediction]:
        def finish(episodes: dict[int, Episode]) -> list[Prediction]:
            return [
                Prediction(each.messages[-1]["content"], each.is_cut, episode=as_lines(each.messages))
                for each in episodes.values()
            ]

        seeds = {row: (decoding.seed, row) for row in chats}
        starts = [Start(chat, columns_of(chat), seeds[row], seeds[row]) for row, chat in chats.items()]
        limit, remedy = decoding.max_new_tokens, "Lower --max-new-tokens."
        of_ranks = agent.play(starts, self.sampler, decoding.sampling, limit, self.processes, finish, remedy)
        return dict(zip(chats, (each for own in of_ranks for each in own), strict=True))

    def as_prediction(self, tokens: list[int]) -> Prediction:
        """The text without its stop token. Other special tokens stay, since they may mark a tool call."""
        is_cut = tokens[-1] not in self.sampler.stop_ids
        text = self.prompter.tokenizer.decode(
            tokens if is_cut else tokens[:-1], clean_up_tokenization_spaces=False
        )
        return Prediction(text.removeprefix(self.prompter.answer_lead), is_cut)


def toolbox_of(run: StoredRun) -> Toolbox | None:
    """The tools and the environment that the run was trained with, if it has any. This runs its code."""
    settings = run.config.method
    if not (isinstance(settings, AgentSettings) and settings.is_agent):
        return None
    require_trusted(run, "method.tools", "method.environment")
    with redirect_stdout(sys.stderr):
        return Toolbox(settings)


def columns_of(chat: ChatRecord) -> dict[str, Any]:
    """What an environment's `reset` is given: the row's columns, or without a row only the prompt."""
    return (
        dict(json.loads(chat.row_json)["columns"]) if chat.row_json else {"prompt": deepcopy(chat.messages)}
    )


def decoding_for(
    run: StoredRun, max_new_tokens: int | None, sampling: Sampling, seed: int, schema: Any = None
) -> Decoding:
    """Unless a token limit is given, it is enough for any trained answer. `schema=True` is the run's own."""
    if max_new_tokens is None:
        longest = 0 if run.preflight.get("style") == "text" else run.preflight.get("longest_answer", 0)
        of_episodes = run.config.method.sampled_tokens if run.config.method.is_agent else 0
        max_new_tokens = max(Decoding.max_new_tokens, int(longest * 1.25), of_episodes)
    if schema is None or schema is False:
        return Decoding(max_new_tokens, sampling, seed)
    if run.config.method.is_agent:
        raise InputError(f"{run.name} calls tools, which a schema would forbid. Remove --schema.")
    if schema is True and not (schema := run.task.schema):
        raise InputError(f"{run.name} has no schema of its own. Name a file that holds one: --schema FILE")
    return Decoding(max_new_tokens, sampling, seed, read_schema(schema))


def classifies(run: StoredRun, decoding: Decoding, generate: bool) -> bool:
    """Whether the answers are chosen among the run's classes."""
    return bool(run.task.labels) and not (generate or decoding.schema or decoding.sampling.temperature)


def trained_sources(run: StoredRun) -> list[TrainedSource]:
    settings = run.config.data.all_sources()
    reports = run.preflight["sources"]  # `eval_path` comes last
    stored_format, base = run.signature.format, run.signature.base
    takes_images = bool(base and "vision_config" in json.loads(base.config))
    of_the_run = stored_format, takes_images, run.config.method.has_environment
    return [
        TrainedSource(own.path, own, each["format"], each["columns"], *of_the_run)
        for own, each in zip(settings, reports, strict=False)
    ]
