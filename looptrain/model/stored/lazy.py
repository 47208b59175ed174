"""A tensor that is read or computed each time that it is used, and takes no memory in between."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


@dataclass
class _Source:
    read: Callable[[], Tensor]
    changed: Tensor | None = None  # once it has been changed in place, it stays in memory


class LazyTensor(Tensor):
    """Every operation gets the real tensor.

    Accelerate's offload hooks would miss a module that uses its child's weight, and PEFT loads an adapter
    onto these tensors unchanged.
    """

    _source: _Source
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, like: Tensor, read: Callable[[], Tensor] | _Source) -> "LazyTensor":
        """`like` gives the shape and the type. It may be on the meta device."""
        cpu = torch.device("cpu")
        self: LazyTensor = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=cpu)
        self._source = read if isinstance(read, _Source) else _Source(read)
        return self

    def __init__(self, like: Tensor, read: Callable[[], Tensor] | _Source) -> None:
        pass

    def load(self) -> Tensor:
        source = self._source
        return source.read().to(self.dtype).contiguous() if source.changed is None else source.changed

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operation is torch.ops.aten.detach.default:  # `state_dict` and `nn.Parameter` call this
            return cls(args[0], args[0]._source)
        in_place = operation._schema.is_mutable and isinstance(args[0], cls)
        if in_place:
            args[0]._source.changed = args[0].load().clone()
        result = operation(*tree_map_only(cls, cls.load, args), **tree_map_only(cls, cls.load, kwargs or {}))
        return args[0] if in_place else result


def placeholder(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor of the same shape that holds no data."""
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="meta")


def loaded(tensor: Tensor) -> Tensor:
    return tensor.load() if isinstance(tensor, LazyTensor) else tensor.detach()
