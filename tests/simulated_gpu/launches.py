"""How many kernels an operator launches on CUDA. Most launch one."""

from functools import cache

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense

from tests.simulated_gpu.state import card

aten = torch.ops.aten
_NO_KERNEL = ("empty", "new_empty", "detach", "alias", "_unsafe_view", "lift_fresh", "_local_scalar_dense")
_NO_KERNEL += ("_record_function", "set_", "resize_", "is_", "_has_", "sym_")
_TENSORS_IN_A_COPY = 64  # `depth_to_max_tensors` in MultiTensorApply.cuh


@cache
def computes(operator):
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return operator.namespace != "prim" and not is_view and not operator.__name__.startswith(_NO_KERNEL)


def loops_over_groups(operator, args):
    """Only bf16 on sm90 and sm100 has a grouped kernel. Otherwise the host reads the offsets and loops."""
    if operator is not aten._grouped_mm.default:
        return False
    return card.capability[0] not in (9, 10) or args[0].dtype != torch.bfloat16


def launches(operator, args):
    if operator is aten._fused_rms_norm.default:
        return 1 + (not args[0].is_contiguous())
    if operator is aten._fused_rms_norm_backward.default:
        return sum(args[5]) + sum(not each.is_contiguous() for each in args[:2])
    if operator is aten._foreach_copy_.default:
        return -(-len(args[0]) // _TENSORS_IN_A_COPY) if _copied_together(*args[:2]) else len(args[0])
    if loops_over_groups(operator, args):
        return len(args[0] if len(args) < 3 or args[2] is None else args[2])
    return 1


def _copied_together(targets, sources):
    """Each list needs one dtype, and each pair one dense layout."""

    def layout(tensor):
        return [(size, step * (size > 1)) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]

    return all(len({each.dtype for each in side}) == 1 for side in (targets, sources)) and all(
        is_dense(target) and layout(target) == layout(source)
        for target, source in zip(targets, sources, strict=True)
    )
