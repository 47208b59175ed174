"""The models that `looptrain eval` measures: bringing them to the same rows, and loading each."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.data.store.overlap import Digests
from looptrain.errors import InputError
from looptrain.evaluation.images import set_up_images
from looptrain.evaluation.measurement import in_chunks
from looptrain.evaluation.verdict import STARTED_FROM
from looptrain.model.base import find_base
from looptrain.model.lora import load_adapter
from looptrain.model.probes import use_savings
from looptrain.rollouts.probe import inference_sampler, sampler_that_sees
from looptrain.rollouts.sampler import Sampler
from looptrain.runs.result import load_checked_result, load_for_inference
from looptrain.runs.stored import StoredRun
from looptrain.runtime.processes import Processes


@dataclass(frozen=True)
class ComparedModel:
    """A run's result or a plain model, with the eval rows as it tokenizes them."""

    run: StoredRun | None  # None for a plain model
    config: Config  # as the rows were read
    data: PreparedData
    trained: Digests | None = None  # hashes of the rows that its run was trained on
    labels: dict[str, list[int]] = field(default_factory=dict)  # see `Task`
    warnings: Sequence[str] = ()  # about the eval rows
    is_base: bool = False  # the model before the run, and not its result
    start: StoredRun | None = None  # the checkpoint that stands in for the base

    @property
    def name(self) -> str:
        return "the base model" if self.is_base else self.run.name if self.run else self.config.model.name

    def with_rows(self, indices: Iterable[int]) -> "ComparedModel":
        """A copy with only these eval rows, in this order."""
        return replace(self, data=replace(self.data, eval=self.data.eval.only(list(indices))))

    def load(self, config: Config, processes: Processes) -> Sampler:
        """The model, with every fast path that passes the probes. `config` is that of the measurement."""
        data, base_only, was_tiled = self.data, self.is_base and not self.start, False
        if self.run:
            result = load_checked_result(self.start or self.run, processes, base_only)
            model, base, stop_ids = result.model, result.base, result.prompting.stop_token_ids
            was_tiled = bool(self.run.summary.choices.get("tiling", {}).get("value"))
        else:
            base, stop_ids = find_base(self.config.model), data.prompting.stop_token_ids
            precision = "fp32" if processes.placement.dtype == torch.float32 else "auto"
            model = load_for_inference(base, self.config.model, processes.device.type, precision, "")
        if base_only and not config.method.is_supervised and config.lora and config.lora.adapter:
            model = load_adapter(model, os.path.expanduser(config.lora.adapter))  # the run's reference had it
        sampler = inference_sampler(
            model, processes, stop_ids, eval_example=data.eval.longest(), max_length=data.max_length
        )
        if config.train.tiling is True or was_tiled:
            use_savings(sampler.policy, True, False, False, data.eval.longest())
        set_up_images(sampler.policy, base, data, in_chunks(data.eval), config.images, processes)
        return sampler_that_sees(sampler) if sampler.policy.vision else sampler


def on_the_same_rows(
    models: list[ComparedModel], lead: ComparedModel
) -> tuple[list[ComparedModel], list[str]]:
    """The models with the same eval rows in one order, and notes on what is compared.

    `lead` is the one by whose method all are measured.
    """
    config = lead.config
    if models[0].is_base and len(models) == 2:
        if not (start := config.starting_point):
            return models, []
        note = f"This run started from {start}. To compare with that, give it to `eval` first."
        return models, [note if config.method.is_supervised else STARTED_FROM.format(start)]
    if not (config.method.is_supervised and all(each.config.method.learns_answers for each in models)):
        if any(each.data.tokenizer.get_vocab() != lead.data.tokenizer.get_vocab() for each in models):
            raise InputError("These runs have different tokenizers. Evaluate each by itself.")
        note = f"All are measured by the method of {lead.name}. Any other may have trained on these rows."
        return [replace(each, data=lead.data) for each in models], [note]

    for index_of in _by_place, _by_content:  # another file may still have the same rows
        indices = [index_of(each.data) for each in models]
        if common := [row for row in indices[-1] if all(row in each for each in indices)]:
            break
    else:
        raise InputError(
            "The runs hold out no row in common. Name rows that none was trained on with --data FILE."
        )
    notes, counts = [], [len(each.data.eval) for each in models if each.run]
    models = [each.with_rows(own[row] for row in common) for each, own in zip(models, indices, strict=True)]
    if len(common) < max(counts, default=0):
        notes.append(
            f"The runs have {' and '.join(f'{count:,}' for count in counts)} rows to measure. Only the "
            f"{len(common):,} that they have in common count."
        )
    if any(each.run and each.config.method.name != config.method.name for each in models):
        notes.append(f"All are measured by the loss of {lead.name}.")
    digests = [each.data.eval.row_field("digest") for each in models]
    if not all(np.array_equal(each, digests[0]) for each in digests):
        notes.append(
            "The runs turn these rows into different tokens. The change in loss is for each of the first "
            "run's targets, and is fair only if both train the same text."
        )
    return models, notes


def _by_place(data: PreparedData) -> dict[Hashable, int]:
    """Each eval row's index, keyed by its file and row number."""
    configs = {id(each.store): each.config for each in data.loaded}
    sources = {part.source: configs[id(part.store)] for part in data.eval.parts}
    files = {at: (os.path.realpath(each.path), each.subset, each.split) for at, each in sources.items()}
    return {(files[source], *rest): index for index, (source, *rest) in enumerate(data.eval.row_keys())}


def _by_content(data: PreparedData) -> dict[Hashable, int]:
    """Each eval row's index, keyed by the hash of its tokens and the number of equal rows before it."""
    seen = Counter[int]()
    indices: dict[Hashable, int] = {}
    for index, digest in enumerate(data.eval.row_field("digest").tolist()):
        indices[digest, seen[digest]] = index
        seen[digest] += 1
    return indices
