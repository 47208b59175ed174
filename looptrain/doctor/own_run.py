"""Checks of one run's own model, data and settings. Nothing is written to its folder."""

from dataclasses import dataclass
from pathlib import Path

import torch

from looptrain.batching.collators import batches_for_rank
from looptrain.batching.plan import Plan
from looptrain.config.schema import Config
from looptrain.data.prepare import prepare_data
from looptrain.doctor.check import Failed, Skipped
from looptrain.export.formats import refuse_unexportable
from looptrain.kernels.compilation import missing_compiler
from looptrain.methods import METHODS
from looptrain.methods.context import Context, Rows
from looptrain.methods.rewards import Rewards
from looptrain.model.assemble import assemble
from looptrain.model.base import find_base
from looptrain.model.policy import COMPILED
from looptrain.rollouts.probe import probed_sampler
from looptrain.runtime.processes import Processes, distributed_job
from looptrain.training.optimizers import build_optimizers
from looptrain.training.resolve import with_adapters_tokens, with_earlier_stage
from looptrain.training.tuning.memory_remedies import explaining_lack_of_memory
from looptrain.training.tuning.setup import Setup, set_up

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
        with (
            distributed_job(train, model.attention) as processes,
            explaining_lack_of_memory(self.config, processes.device),
        ):
            return processes.with_fp32_fallback(lambda: self._start(processes))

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

    def _start(self, processes: Processes) -> str:
        config, train, device = with_earlier_stage(self.config), self.config.train, processes.device
        base = find_base(config.model)
        refuse_unexportable(config, base)
        config = with_adapters_tokens(config, base)
        data = prepare_data(config, base.location, base.max_positions)
        policy, _ = assemble(config.model, config.lora, train.seed, base, data, processes)
        plan = Plan(data, train)
        rewards = Rewards(config.method, data, plan.total_steps)
        rewards.refuse_unusable()
        context = Context(
            config,
            data,
            processes,
            sampler=lambda: sampler,
            layout=lambda: layout,
            all_rows=lambda: [Rows(data.train, plan.rows(1))],
            reward=lambda samples, step: processes.on_main(lambda: rewards(samples, step)),
        )
        method = METHODS[config.method.name](context)
        # Set up as for a run with no step left, so that no time goes into timing trials.
        setup = set_up(
            policy, train, config.method, data, plan, plan.total_steps, processes, self.folder / "memory.json"
        )
        layout = setup.memory.layout
        if config.method.samples_answers:
            sampler = probed_sampler(policy, processes, data.prompting.stop_token_ids)
        policy.temperature = config.method.temperature or 1.0
        method.begin(policy)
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
        self._setup, self._missing_compiler = setup, missing_compiler(device)
        return (
            f"{base.config.model_type} loads in {processes.placement.precision.value} and takes a step of "
            f"{train.optimizer}; micro-batches of {layout.max_tokens} tokens fit, with "
            f"{setup.memory.budget.recomputed_layers} layers recomputed"
        )

    def _started(self) -> Setup:
        if self._setup is None:
            raise Skipped("the run did not start")
        return self._setup
