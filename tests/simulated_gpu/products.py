"""Matrix products, and the other operators of which CUDA's form takes more than the CPU's."""

import torch

from tests.simulated_gpu.state import HALF, card, require

aten = torch.ops.aten
_HISTC = aten.histc.default
PRODUCTS = {
    getattr(aten, name + suffix).default: getattr(torch, name)
    for name, suffix in [("mm", ""), ("bmm", ""), ("addmm", ""), ("addmm", "_"), ("baddbmm", "")]
} | {aten.baddbmm_.default: torch.baddbmm}
WITH_OUT_DTYPE = {
    getattr(getattr(aten, name), overload): getattr(torch, name)
    for name in ("mm", "bmm", "addmm", "baddbmm")
    for overload in ("dtype", "dtype_out")
}


def compute(operator, args, kwargs):
    """Products in 16 bits are summed in fp32, as on a GPU. Many CPUs are also far slower in 16 bits."""
    if operator in WITH_OUT_DTYPE:
        return _with_out_dtype(WITH_OUT_DTYPE[operator], *args, **kwargs)
    if operator is _HISTC:  # only CUDA's takes integers
        return operator(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    if operator not in PRODUCTS or args[0].dtype not in HALF or len({each.dtype for each in args}) > 1:
        return operator(*args, **kwargs)
    result = PRODUCTS[operator](*(each.float() for each in args), **kwargs)
    return args[0].copy_(result) if operator._schema.is_mutable else result.to(args[0].dtype)


def _with_out_dtype(product, *args, out=None, **factors):
    """The checks are those of aten/src/ATen/native/cuda/Blas.cpp and ATen/cuda/CUDABlas.cpp."""
    *added, first, second, dtype = args
    require(first.dtype == second.dtype, "input dtypes must be the same")
    require(
        dtype == first.dtype or (dtype == torch.float32 and first.dtype in HALF),
        "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs",
    )
    require(
        all(each.dtype in (dtype, first.dtype) for each in added),
        "self dtype must match either out_dtype or mat1 dtype",
    )
    require(out is None or out.dtype == dtype, "out_dtype must be the same as the dtype of the out tensor")
    require(
        (first.dtype, dtype) != (torch.bfloat16, torch.float32) or card.capability >= (8, 0),
        "a product of bf16 into fp32 needs compute capability 8",
    )
    wide = torch.promote_types(dtype, torch.float32)
    result = product(*(each.to(wide) for each in args[:-1]), **factors).to(dtype)
    return result if out is None else out.copy_(result)
