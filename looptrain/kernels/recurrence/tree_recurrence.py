"""Makes a hybrid model's convolutions and scans follow a prefix tree.

Transformers has no interface for these, as it has for attention. But every hybrid calls functions of the same
few names from its own module, so those are swapped. The probes catch a model that does otherwise.
"""

import inspect
import logging
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from looptrain.kernels.decode_cache import DecodeCache
from looptrain.kernels.fused import Normalize
from looptrain.kernels.recurrence.convolution import cached_convolution, tree_convolution
from looptrain.kernels.recurrence.fla import fla_delta_rule
from looptrain.kernels.recurrence.scan import cached_scan, tree_scan
from looptrain.kernels.tree_scope import Attributes, swapped

_DELTA, _DELTA_RULE = "gated_delta_rule", "torch_chunk_gated_delta_rule"


_EPSILON = 1e-6  # of the delta rule's L2 norm, as in Transformers
_FUNCTION_NAMES = (
    r"causal_conv1d_(fn|update)|\w+_delta_(rule|attention)|mamba\w+(scan|update|combined|inner_fn)"
)


class TreeRecurrence:
    """One model's replacement functions. They take Transformers' arguments, for a batch of one."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.use_fla = False
        self.cache: DecodeCache | None = None  # set while answers are generated
        self._tree: Any = None
        ours: dict[str, Callable[..., Any]] = {
            "causal_conv1d_fn": self._convolve,
            _DELTA_RULE: self._delta_rule,
            "mamba2_chunk_scan": self._mamba2_scan,
            # Transformers' function runs a whole mixer in one kernel. If it returns None, the mixer calls the
            # convolution and the scan separately.
            "mamba2_split_conv1d_scan_combined": lambda *_, **__: None,
        }
        own = _own_functions(model)
        # Transformers would warn that its PyTorch fallbacks are slow, though only the probes run them.
        if own:
            logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
        # These are not compiled, since torch.compile would build a graph for each shape of tree.
        self._on_tree = {place: torch.compiler.disable(ours[place[1]]) for place in own if place[1] in ours}
        # Transformers uses any GPU kernel that is installed, and some versions do so even on a CPU.
        plain = _in_plain_pytorch(own)
        self._with_fla = own if device.type == "cuda" else plain
        self._without_fla = {**self._with_fla, **{each: plain[each] for each in own if _DELTA in each[1]}}

    @property
    def has_delta_rule(self) -> bool:
        return any(name == _DELTA_RULE for _, name in self._on_tree)

    def following(self, tree: Tensor | None) -> AbstractContextManager[None]:
        """Run along this tree inside the block. With None, use the model's own functions."""
        on_rows = self._with_fla if self.use_fla else self._without_fla
        functions = on_rows if tree is None else self._on_tree
        return swapped({**functions, (self, "_tree"): tree})

    def _convolve(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **_: Any,
    ) -> Tensor:
        states = _one_row(hidden_states.mT)
        convolve = partial(cached_convolution, self.cache) if self.cache else tree_convolution
        output = convolve(states.to(weight.dtype), weight, bias, dilation, self._tree)
        return (ACT2FN[activation](output) if activation else output).to(states.dtype)[None].mT

    def _delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **_: Any,
    ) -> tuple[Tensor, None]:
        query, key, value, g, beta = map(_one_row, (query, key, value, g, beta))
        if self.use_fla and not self.cache:
            return fla_delta_rule(query, key, value, g, beta, use_qk_l2norm_in_kernel, self._tree)[None], None
        scale = query.shape[-1] ** -0.5
        if use_qk_l2norm_in_kernel:
            query, key = Normalize.apply(query, scale, _EPSILON), Normalize.apply(key, 1.0, _EPSILON)
        else:
            query = query * scale
        return self._scan(query, key, value, g, beta)[None], None

    def _mamba2_scan(
        self,
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        chunk_size: int,
        D: Tensor | None = None,
        dt_bias: Tensor | None = None,
        dt_softplus: bool = False,
        dt_limit: tuple[float, float] = (0.0, float("inf")),
        **_: Any,
    ) -> Tensor:
        inputs, step, keys, queries = map(_one_row, (hidden_states, dt.float(), B, C))
        step = step if dt_bias is None else step + dt_bias
        step = (F.softplus(step) if dt_softplus else step).clamp(*dt_limit)
        dtype = torch.float32 if inputs.dtype == torch.float16 else inputs.dtype  # fp16 could overflow
        values = (inputs * step[..., None]).to(dtype)
        output = self._scan(queries, keys, values, A * step, None).float()
        return (output if D is None else torch.addcmul(output, D[..., None], inputs))[None]

    def _scan(self, *inputs: Any) -> Tensor:
        if self.cache:
            return cached_scan(self.cache, self._tree, *inputs)
        return tree_scan(*inputs, tree=self._tree)[0]  # type: ignore[misc]


def _one_row(batch: Tensor) -> Tensor:
    if len(batch) != 1:
        raise NotImplementedError("the model runs a recurrent layer on several rows at once")
    return batch.squeeze(0)


def _own_functions(model: nn.Module) -> Attributes:
    """The functions that the model's recurrent layers call. Each uses a GPU kernel if one is installed."""
    mixers = (each for each in model.modules() if any(isinstance(c, nn.Conv1d) for c in each.children()))
    sources = {sys.modules[type(mixer).__module__] for mixer in mixers}
    return {
        (source, name): function
        for source in sources
        for name, function in vars(source).items()
        if re.fullmatch(_FUNCTION_NAMES, name) and callable(function)
    }


def _in_plain_pytorch(functions: Attributes) -> Attributes:
    return {place: inspect.unwrap(function) for place, function in functions.items()}


def without_gpu_kernels(model: nn.Module) -> AbstractContextManager[None]:
    """Run a model on the CPU in plain PyTorch. Some Transformers versions would call a GPU kernel there."""
    return swapped(_in_plain_pytorch(_own_functions(model)))
