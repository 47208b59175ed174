"""A frozen tensor that is stored in 4 bits. bitsandbytes' own layers cover linear weights only."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from looptrain.kernels.linear import concatenated

_aten = torch.ops.aten
_SLICE_VALUES = 2**30  # bitsandbytes counts a tensor's values in 32 bits


class FourBitTensor(Tensor):
    """Has the shape and dtype of the original values, and dequantizes them for any operation.

    So the model's own forward pass and PEFT can use it as a plain weight. bitsandbytes' parametrization would
    not do: PEFT adapts experts by a parametrization too, and cannot remove its own beside another.
    """

    slices: list[tuple[Tensor, Any]]  # the packed values and their scales, for some rows each
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, like: Tensor, slices: list[tuple[Tensor, Any]]) -> Any:
        tensor = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        tensor.slices = slices
        return tensor

    @classmethod
    def of(cls, values: Tensor, kind: str, double_quant: bool) -> "FourBitTensor":
        from bitsandbytes.functional import quantize_4bit

        options = {"quant_type": kind, "compress_statistics": double_quant}
        return cls.of_slices(values, values, partial(quantize_4bit, **options))

    @classmethod
    def of_slices(
        cls, like: Tensor, values: Tensor, quantize: Callable[[Tensor], tuple[Tensor, Any]]
    ) -> "FourBitTensor":
        parts = values.detach().split(max(1, _SLICE_VALUES // values[0].numel()))
        # Flat, since on a CPU bitsandbytes 0.50 is wrong for rows that are no multiple of its blocks.
        return cls(like, [quantize(part.flatten()) for part in parts])

    def unpacked(self) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        parts = [dequantize_4bit(packed, scales).view(-1, *self.shape[1:]) for packed, scales in self.slices]
        return concatenated(parts).to(self.dtype)

    def unpacked_rows(self, rows: Tensor) -> Tensor:
        """`unpacked()[rows]`, without unpacking the other rows, and without a host-device sync."""
        from bitsandbytes.functional import QuantState, dequantize_4bit

        size, first = self.shape[1:].numel(), self.slices[0][1]
        if size % first.blocksize or len(rows) * size > _SLICE_VALUES:  # rows share a scale, or are too many
            return self.unpacked().index_select(0, rows)
        chosen: list[Tensor] = []  # the rows' codes, and their scales
        start = 0
        for packed, state in self.slices:
            count = state.shape[0] // size
            own = (rows - start).clamp_(0, count - 1)
            found = [each.view(count, -1).index_select(0, own) for each in (packed, _scales(state))]
            if chosen:
                found = [
                    torch.where(rows[:, None] < start, *pair) for pair in zip(chosen, found, strict=True)
                ]
            chosen, start = found, start + count
        shape = torch.Size([len(rows) * size])
        state = QuantState(
            chosen[1].flatten(), shape, first.code, first.blocksize, first.quant_type, first.dtype
        )
        values: Tensor = dequantize_4bit(chosen[0].view(-1, 1), state)
        return values.view(-1, *self.shape[1:]).to(self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """A plain weight, since PEFT copies a module in order to train it in full."""
        return torch.nn.Parameter(self.unpacked(), requires_grad=False)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"FourBitTensor({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if isinstance(first, cls):
            if operator is _aten.detach.default:  # nn.Parameter calls this, and needs the same type back
                return cls(first, first.slices)
            if operator is _aten.set_.source_Tensor and args[1] is first:  # PEFT's parametrization does this
                return first
            if operator._schema.is_mutable:
                raise RuntimeError(f"{operator} cannot change a tensor that is stored in 4 bits")
        return operator(*tree_map_only(cls, cls.unpacked, args), **(kwargs or {}))


def _scales(state: Any) -> Tensor:
    """The scale of each block. Double quantization packs the scales too, in blocks that span rows."""
    from bitsandbytes.functional import dequantize_blockwise

    scales: Tensor = (
        dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    )
    return scales
