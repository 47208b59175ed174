"""Checks of one run's own model, data and settings. Nothing is written to its folder."""

from dataclasses import dataclass
from pathlib import Path

import torch

from looptrain.batching.collators import batches_for_rank
from looptrain.batching.plan import Plan
from looptrain.config.schema import Config
from looptrain.doctor.check import Failed, Skipped
from looptrain.evaluation.images import set_up_images
from looptrain.export.formats import refuse_unexportable
from looptrain.kernels.compilation import missing_compiler
from looptrain.methods.build import begin_method
from looptrain.methods.context import Rows
from looptrain.model.assemble import assemble
from looptrain.model.policy import COMPILED
from looptrain.runtime.processes import Processes, distributed_job
from looptrain.training.optimizers import build_optimizers
from looptrain.training.resolve import Resolved, resolve
from looptrain.training.start import fit_to_machine
from looptrain.training.tuning.advice import explaining_lack_of_memory
from looptrain.training.tuning.estimates import place_weights
from looptrain.training.tuning.setup import Setup

# These are tested on the prefix tree, so only a limit in the model's config may keep one of them from it.
_TREE_FAMILIES = {"llama", "gpt2", "phi", "gpt_neox", "mistral", "mixtral", "cohere", "granite"}
_TREE_FAMILIES |= {"qwen2", "qwen3", "gemma2", "gemma3_text", "gemma4_text", "gpt_oss", "qwen3_moe"}
_TREE_FAMILIES |= {"qwen3_5_text", "qwen3_next", "lfm2", "falcon_h1", "nemotron_h", "granitemoehybrid"}


@dataclass
class OwnRun:
    config: Config
    folder: Path
    _setup: Setup | None = None
    _missing_compiler: str | None = None
    _family: str = ""

    def starts(self) -> str:
        model, train = self.config.model, self.config.train
        with distributed_job(train, model.attention) as processes:
            resolved = resolve(self.config, processes.on_main)
            with explaining_lack_of_memory(resolved.config, resolved.base, processes):
                return processes.with_fp32_fallback(lambda: self._start(resolved, processes))

    def packing(self) -> str:
        choice = self._started().choices["packing"]
        if cause := self._started().fallbacks.get("tree packing"):
            is_expected = self._family not in _TREE_FAMILIES or cause.startswith("the model ")
            raise (Skipped if is_expected else Failed)(f"this model trains {choice.value}: {choice.reason}")
        return f"{choice.value} ({choice.reason})"

    def fast_paths(self) -> str:
        setup = self._started()
        off = [path for path in setup.fallbacks if path != COMPILED and not path.endswith(" packing")]
        if off:
            raise Failed("; ".join(f"{path} is off, as {setup.fallbacks[path]}" for path in off))
        return f"{setup.choices['fast_paths'].value} ({setup.choices['fast_paths'].reason})"

    def compilation(self) -> str:
        fault = self._started().fallbacks.get(COMPILED)
        if self.config.train.compile is not True:
            raise Skipped("add --train.compile true to try it on this model")
        if fault:
            raise Skipped(fault) if self._missing_compiler else Failed(fault)
        return "the compiled layers match the model's own"

    def _start(self, resolved: Resolved, processes: Processes) -> str:
        config, method, base, train = resolved.config, resolved.method, resolved.base, resolved.config.train
        data = resolved.read_data()
        refuse_unexportable(config, base, data.prompting.image_settings)
        method.setup(config, data)
        method.refuse_unusable_rows()
        estimate = place_weights(config, base, data, processes)
        policy, _ = assemble(
            config.model, config.lora, train.seed, base, data, processes, None, config.images.train_tower
        )
        plan, record = Plan(data, train), self.folder / "memory.json"
        rows = [Rows(data.train, [data.train.longest_row(), *plan.rows(1)])]
        set_up_images(policy, base, data, rows, config.images, processes)
        # As for a run with no step left, so that no time goes into timing trials.
        setup, _ = fit_to_machine(policy, method, estimate, data, plan, plan.total_steps, processes, record)
        layout = setup.memory.layout
        begin_method(method, policy, [Rows(data.train, plan.rows(1))])
        with torch.no_grad():
            step = method.prepare(plan.step(1), policy)
        for batch in batches_for_rank(step.groups, layout, processes.rank)[:1]:  # equal rewards leave none
            total = method.loss(policy, batch).total
            total.backward()
            if not bool(total.isfinite()):
                raise Failed("the loss of its first rows is not finite")
        for optimizer in build_optimizers(policy.model, train):
            optimizer.step()
        self._family = base.config.get_text_config().model_type
        self._setup, self._missing_compiler = setup, missing_compiler(processes.device)
        return (
            f"{base.config.model_type} loads in {processes.placement.precision.value} and takes a step of "
            f"{train.optimizer}; it fits in {setup.memory.budget}"
        )

    def _started(self) -> Setup:
        if self._setup is None:
            raise Skipped("the run did not start")
        return self._setup
