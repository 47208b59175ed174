"""The policy: the model that is trained, with its fast paths. Methods get log-probabilities from it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from looptrain.batching.collators import Batch, collate_groups
from looptrain.batching.layout import Packing
from looptrain.batching.tree import Indices, Tree
from looptrain.compat import reset_fsdp
from looptrain.data.example import Example
from looptrain.errors import LooptrainError, cause_of
from looptrain.kernels.attention.tree_attention import TreeAttention
from looptrain.kernels.attention.varlen import has_efficient_kernel, has_flash_kernel
from looptrain.kernels.compilation import missing_compiler
from looptrain.kernels.decode_cache import DecodeCache
from looptrain.kernels.decoder_layers import DecoderLayers
from looptrain.kernels.fused import FusedRotary, joined_layers, possible_fusions, use_fusions
from looptrain.kernels.fused_lora import AdapterCopies
from looptrain.kernels.linear import PackedWeights, linear
from looptrain.kernels.loss import (
    LogitTransform,
    LossTask,
    TeacherLogits,
    chunked_log_probs,
    chunked_loss,
    cross_entropy_task,
    divergence_task,
)
from looptrain.kernels.recurrence import fla
from looptrain.kernels.recurrence.tree_recurrence import TreeRecurrence
from looptrain.kernels.tiles import tile_length
from looptrain.kernels.tree_scope import TreeScope, as_tensor, swapped
from looptrain.model.architecture import decoder_of, max_positions, place_of, towers_of
from looptrain.model.vision.inputs import Shown, Vision
from looptrain.runtime.frozen_shards import FrozenShards
from looptrain.runtime.memory import is_out_of_memory, release_cache_if_short
from looptrain.runtime.offload import HostEmbedding

# A fast path is an optimization that can be turned off. These names are stored in summary.json.
CHUNKED_LOSS, FLASH, COMPILED = "chunked loss", "flash attention", "compilation"
EFFICIENT, FLA = "efficient attention", "flash-linear-attention"
COMPILED_LOSS, ROTARY, PACKED = "compiled loss", "fused rotary", "packed weights"
PREFETCH = "prefetched weights"
ATTENTION_KERNELS = {FLASH: "flash", EFFICIENT: "efficient"}  # the kernel that each of these paths turns on
Result = TypeVar("Result")


class CrossEntropy(NamedTuple):
    total: Tensor  # the fp32 sum to differentiate; for a mixture of experts, with its balancing loss
    losses: Tensor  # of each target, without a gradient
    correct: Tensor | None  # whether each target was the likeliest token; None while gradients are on


class Policy(nn.Module):
    """A model with its packing and fast paths. Both are off until probes.py has checked them.

    DDP and FSDP wrap the policy and not the model, since the chunked loss calls the model's head separately.
    """

    ddp: nn.Module | None = None
    vision: Vision | None = None  # set by image_probes.py, where there are images
    has_dropout = True  # if False, the model stays in evaluation mode while it trains
    temperature = 1.0  # divides the logits in every loss; generation has a temperature of its own

    def __init__(
        self, model: Any, dtype: torch.dtype, device: torch.device, shards: FrozenShards | None = None
    ) -> None:
        super().__init__()
        self.model, self.dtype, self.device, self.shards = model, dtype, device, shards
        self.host_embedding = HostEmbedding(model)
        self._tower_places = [place_of(model, path) for path in towers_of(model)]
        with self._towers_hidden():
            self.tree_attention = TreeAttention(model.config)
            self.tree_recurrence = TreeRecurrence(model, device)
            self._rotary, self._adapter_copies = FusedRotary(model), AdapterCopies()
            self._packed = PackedWeights(model, dtype, device)
            self._scope = TreeScope(
                self.tree_attention, self.tree_recurrence, self._rotary, self._adapter_copies
            )
            self.layers = DecoderLayers(model, self._scope, device)
        if self._tower_places:
            decoder_of(model).register_forward_pre_hook(self._with_towers_in_graph, with_kwargs=True)
        self.packing: Packing = "padded"  # the fastest that has passed the probes
        self.paths: list[str] = []  # the fast paths that are on
        self.paths_version = 0  # counts the calls of `use_paths`, since each makes the CUDA graphs stale
        self.transform: LogitTransform | None = None  # the head's scale and cap, if the chunked loss is on
        self.vocabulary_size: int = model.get_input_embeddings().weight.shape[0]
        self.max_positions = max_positions(model.config) or 2**31
        text = model.config.get_text_config()
        balances = getattr(text, "output_router_logits", False)
        self.balancing_weight = getattr(text, "router_aux_loss_coef", 0.0) if balances else 0.0

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not self.has_dropout:
            for module in self.model.modules():
                # An int8 layer saves what backward needs only in training mode.
                module.training = mode and type(module).__name__ == "Linear8bitLt"
        return self

    def cross_entropy(self, batch: Batch, weights: Tensor | None = None) -> CrossEntropy:
        """The summed cross-entropy of the batch's targets. `weights` has one for each, on the host.

        It runs the head once. `log_probs` runs it twice if the head is trained.
        """
        if weights is not None:
            summed = torch.zeros_like(batch.repeats).index_add(0, batch.prediction_of_target, weights.float())
            batch = replace(batch, repeats=summed)
        return self._run(partial(self._cross_entropy, batch.to(self.device)))

    def log_probs(self, batch: Batch) -> Tensor:
        """The differentiable log-probability of each target, in the order of the batch's examples."""
        return self._run(partial(self._log_probs, batch.to(self.device)))

    def divergence(
        self,
        batch: Batch,
        kind: str,
        teacher: "Policy",
        adapt: Callable[[Tensor], Tensor] = lambda same: same,
    ) -> CrossEntropy:
        """Like `cross_entropy`, but against the teacher's logits at each target, passed through `adapt`."""
        logits = teacher._logits_for(batch)
        return self._run(partial(self._divergence, batch.to(self.device), kind, lambda at: adapt(logits(at))))

    @torch.no_grad()
    def call_model(self, function: Callable[[Any], Result]) -> Result:
        """Call `function(model)` without gradients, under autocast, and with FSDP's weights gathered."""
        with self._scope.following(None):
            return self._run(partial(function, self.model))

    def next_logits(
        self, inputs: dict[str, Tensor], wanted: Tensor, tree: Tensor, cache: DecodeCache
    ) -> Tensor:
        """One forward pass of generation: the fp32 logits at the `wanted` inputs. Call it in `call_model`."""
        with swapped({(self.tree_attention, "cache"): cache, (self.tree_recurrence, "cache"): cache}):
            states, _ = self._states(inputs, tree, wanted)
        return self._logits(states)

    def showing(
        self,
        examples: Sequence[Example],
        paths: Sequence[Indices],
        shape: Sequence[int],
        tree: Tree | None = None,
        skipped: int = 0,
    ) -> AbstractContextManager[Shown]:
        """Show any images of the examples to the forward pass inside the block: see `Vision.showing`."""
        if not any(example.images for example in examples):
            tensor = as_tensor(tree, cached=slice(skipped)) if tree else None
            return nullcontext(Shown({}, tensor, [0] * len(examples)))
        assert self.vision, "add_vision must be called first"
        return self.vision.showing(examples, paths, shape, tree, skipped)

    def forward(self, work: Callable[[], Result]) -> Result:
        """All work on the model goes through here, since this is where DDP and FSDP put their hooks."""
        self._adapter_copies.refresh()
        with self.autocast():
            return work()

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def use_ddp(self, wrapper: nn.Module) -> None:
        """From now on, send forward passes that have gradients through DDP's wrapper of this module."""
        vars(self)["ddp"] = wrapper  # a plain assignment would make the wrapper a child of its own child

    def memory_remedy(self, batch: Batch) -> str:
        """The advice if a pass without gradients runs out of memory on this batch."""
        if len(batch.groups) > 1 and isinstance(self, FSDPModule):  # any other is repeated in halves
            return "Lower train.micro_batch_tokens."
        tiles = self.layers.tiles
        tiling = "" if tiles.is_on or tiles.has_failed else "Set train.tiling = true in the config. "
        return f"{tiling}Shorter rows need a new run, with a lower data.max_length."

    def release_buffers(self) -> None:
        """Free the memory that is needed only during a pass."""
        if self.shards:
            self.shards.release()
        release_cache_if_short(self.device)

    def recover_from_exception(self) -> None:
        """Discard what a failed forward or backward pass left behind."""
        if isinstance(self, FSDPModule):
            reset_fsdp(self)
        self.zero_grad()

    def fault_of(self, check: Callable[[], str | None]) -> str | None:
        """What a check of a fast path finds wrong, or the exception that it raises, as text."""
        try:
            return check()
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, LooptrainError):
                raise
            self.recover_from_exception()
            return f"it raised {cause_of(error)}"

    def possible_paths(self) -> list[str]:
        """The fast paths to probe. Compilation is left out, since it is chosen by timing."""
        with self._towers_hidden():
            paths = [CHUNKED_LOSS, *possible_fusions(self.model)]
        if self._rotary.functions:
            paths.append(ROTARY)
        if self._packed.copies and not self.shards and not isinstance(self, FSDPModule):
            paths.append(PACKED)
        if self.shards and self.device.type == "cuda":
            paths.append(PREFETCH)
        if self.device.type == "cuda" and not missing_compiler(self.device):
            paths.append(COMPILED_LOSS)  # it compiles in seconds, and moves a sixth of the eager loss's bytes
        if has_flash_kernel(self.device, self.dtype):
            paths.append(FLASH)
        elif has_efficient_kernel(self.device):
            paths.append(EFFICIENT)
        return [*paths, FLA] if self.gains_from_fla and fla.has_fla() else paths

    @property
    def has_fixed_weights(self) -> bool:
        """Whether all weights stay at their addresses on the device, as a CUDA graph needs."""
        return not (self.shards or self.host_embedding.is_on or isinstance(self, FSDPModule))

    @property
    def gains_from_fla(self) -> bool:
        return self.tree_recurrence.has_delta_rule and fla.suits_fla(self.device, self.dtype)

    def use_paths(self, paths: Sequence[str]) -> None:
        """Turn these fast paths on, and all the others off."""
        self.paths, self.paths_version = list(paths), self.paths_version + 1
        with self._towers_hidden():
            use_fusions(self.model, paths)
        # FSDP casts each layer's weights by itself, as it gathers them.
        copied = [] if isinstance(self, FSDPModule) else joined_layers(self.model)
        self._adapter_copies.keep(copied, self.dtype)
        self.tree_attention.use_flash, self.tree_attention.use_efficient = FLASH in paths, EFFICIENT in paths
        self.layers.compile, self._rotary.is_on = COMPILED in paths, ROTARY in paths
        self._packed.use(PACKED in paths)
        if self.shards:
            self.shards.stream.use(PREFETCH in paths)
        self.tree_recurrence.use_fla = FLA in paths
        self.transform = self._measure_transform() if {CHUNKED_LOSS, COMPILED_LOSS} & {*paths} else None

    def has_balancing_loss(self) -> bool:
        def ask(model: Any) -> bool:
            tokens = torch.zeros(1, 2, dtype=torch.long, device=self.device)
            output = model(input_ids=tokens, use_cache=False, output_router_logits=True)
            return isinstance(getattr(output, "aux_loss", None), Tensor)

        return hasattr(self.model.config.get_text_config(), "output_router_logits") and self.call_model(ask)

    def _towers_hidden(self) -> AbstractContextManager[None]:
        """Keep the fast paths out of a tower that is trained, since their probes cover only the decoder."""
        return swapped(dict.fromkeys(self._tower_places))

    def _with_towers_in_graph(self, _: Any, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Add a zero to the decoder's input that depends on every trained weight of the towers.

        DDP and FSDP need the same gradients in the same order on all ranks, even on one that has no image.
        """
        if not torch.is_grad_enabled():
            return args, options
        embeddings, towers = options["inputs_embeds"], (getattr(*place) for place in self._tower_places)
        firsts = [each.flatten()[0] for tower in towers for each in tower.parameters() if each.requires_grad]
        zero = 0 * torch.stack(firsts).sum().to(embeddings.dtype) if firsts else 0
        return args, options | {"inputs_embeds": embeddings + zero}

    def _measure_transform(self) -> LogitTransform:
        """Find the scale and soft cap that the model applies after its head, by feeding in known logits."""
        small, huge = 2.0**-12, 2.0**24

        def transformed(model: Any) -> Any:
            tokens = torch.zeros(1, 1, dtype=torch.long, device=self.device)
            with self._head_replaced(torch.tensor([[[small, huge]]], device=self.device)):
                return model(input_ids=tokens, use_cache=False).logits.flatten().tolist()

        small_output, huge_output = self.call_model(transformed)
        scale = small_output / small
        cap = huge_output if huge_output < scale * huge / 2 else None
        return LogitTransform(self.vocabulary_size, 1.0 if abs(scale - 1) < 1e-6 else scale, cap)

    def _run(self, work: Callable[[], Result]) -> Result:
        module = self.ddp if self.ddp is not None and torch.is_grad_enabled() else self
        return module(work)

    def _cross_entropy(self, batch: Batch) -> CrossEntropy:
        states, output = self._predict(batch)
        if self.transform:
            total, losses, correct = chunked_loss(
                states, self._loss_task(batch, self.transform), batch.repeats
            )
        else:
            losses = F.cross_entropy(states, batch.target_ids, reduction="none")
            total, correct = (losses * batch.repeats).sum(), states.argmax(-1) == batch.target_ids
        if self.balancing_weight and self.training:
            # The balancing loss is a mean. Weighted by this batch's targets, it counts once over a step.
            total = total + self.balancing_weight * output.aux_loss * batch.repeats.sum()
        each = batch.prediction_of_target
        return CrossEntropy(total, losses.detach()[each], None if torch.is_grad_enabled() else correct[each])

    def _log_probs(self, batch: Batch) -> Tensor:
        states, _ = self._predict(batch)
        if self.transform:
            log_probs = chunked_log_probs(states, self._loss_task(batch, self.transform))
        else:
            log_probs = -F.cross_entropy(states, batch.target_ids, reduction="none")
        return log_probs.index_select(0, batch.prediction_of_target)

    def _loss_task(self, batch: Batch, transform: LogitTransform) -> LossTask:
        head = self.model.get_output_embeddings()
        compile = COMPILED in self.paths or COMPILED_LOSS in self.paths
        task = cross_entropy_task(head, transform.at(self.temperature), batch.target_ids, compile)
        return self._within_tiles(task, batch)

    def _within_tiles(self, task: LossTask, batch: Batch) -> LossTask:
        tiles = self.layers.tiles
        return task._replace(max_rows=tile_length(batch.size, tiles.width)) if tiles.is_on else task

    def _divergence(self, batch: Batch, kind: str, teacher_logits: TeacherLogits) -> CrossEntropy:
        states, _ = self._predict(batch)
        head, transform = nn.Identity(), LogitTransform(states.shape[1])
        if self.transform:
            head, transform = self.model.get_output_embeddings(), self.transform.at(self.temperature)
        task = self._within_tiles(divergence_task(head, transform, kind, teacher_logits), batch)
        total, losses, agrees = chunked_loss(states, task, batch.repeats)
        each = batch.prediction_of_target
        return CrossEntropy(total, losses[each], None if torch.is_grad_enabled() else agrees[each])

    @torch.no_grad()
    def _logits_for(self, batch: Batch) -> TeacherLogits:
        """Run the teacher on the student's batch. Returns a function that gives a slice of its logits."""
        own = collate_groups(batch.groups, self.packing)  # the student may use another packing
        ours = torch.empty_like(batch.predictors)
        ours[batch.prediction_of_target] = own.predictors[own.prediction_of_target]
        states, _ = self._run(partial(self._predict, replace(own, predictors=ours).to(self.device)))
        return lambda rows: self._logits(states[rows], self.temperature)

    def _logits(self, states: Tensor, temperature: float = 1.0) -> Tensor:
        if not self.transform:
            return states
        head = self.model.get_output_embeddings()
        logits = linear(states, head.weight, head.bias) if type(head) is nn.Linear else head(states)
        return self.transform.at(temperature).apply(logits)

    def _predict(self, batch: Batch) -> tuple[Tensor, Any]:
        inputs: dict[str, Any] = dict(batch.inputs)
        if self.balancing_weight and self.training:
            inputs["output_router_logits"] = True
        with self.showing(batch.examples, batch.paths, inputs["input_ids"].shape, batch.tree) as shown:
            states, output = self._states(inputs | shown.inputs, shown.tree, batch.predictors)
        return states if self.transform or self.temperature == 1 else states / self.temperature, output

    def _states(self, inputs: dict[str, Any], tree: Tensor | None, wanted: Tensor) -> tuple[Tensor, Any]:
        """Run the model. Returns a row for each wanted position, and the model's own output.

        A row is the head's input while the chunked loss is on, and otherwise the fp32 logits.
        """
        with self._scope.following(tree):
            if not self.transform:
                output = self.model(**inputs, use_cache=False)
                return output.logits.flatten(0, 1).index_select(0, wanted).float(), output
            with self._head_replaced(torch.zeros(1, 1, 1, device=self.device)) as head_inputs:
                output = self.model(**inputs, use_cache=False)
            return head_inputs[0].flatten(0, 1).index_select(0, wanted), output

    @contextmanager
    def _head_replaced(self, logits: Tensor) -> Iterator[list[Tensor]]:
        """Make the head return `logits` without computing anything. Yields a list that gets its inputs."""
        head, inputs = self.model.get_output_embeddings(), []

        def collect(hidden: Tensor) -> Tensor:
            inputs.append(hidden)
            return logits

        head.forward = collect
        try:
            yield inputs
        finally:
            del head.forward
