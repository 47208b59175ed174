"""The fused RMS norm, after layer_norm_kernel.cu. It computes in fp32 and rounds once, after the weight.

`F.rms_norm` calls it where the input and the weight have one dtype, and otherwise takes several operators.
"""

import torch

from tests.simulated_gpu.state import require


def _widened(*given):
    dtypes = {each.dtype for each in given if each is not None}
    require(len(dtypes) == 1, f"the fused norm expected one scalar type, but found {dtypes}")
    wide = torch.promote_types(given[0].dtype, torch.float32)
    return [None if each is None else each.to(wide).contiguous() for each in given]


def _dimensions(states, shape, weight):
    require(
        list(states.shape[-len(shape) :]) == shape and (weight is None or list(weight.shape) == shape),
        f"the fused norm expected an input and a weight of normalized_shape {shape}",
    )
    return list(range(-len(shape), 0))


def forward(states, shape, weight, eps):
    wide, factor = _widened(states, weight)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    inverse = (wide.square().mean(_dimensions(states, shape, weight), keepdim=True) + eps).rsqrt()
    return (wide * inverse if weight is None else wide * inverse * factor).to(states.dtype), inverse


def backward(grad, states, shape, inverse, weight, wanted):
    upstream, wide, factor = _widened(grad, states, weight)
    dimensions = _dimensions(states, shape, weight)
    require(inverse.dtype == wide.dtype and inverse.is_contiguous(), "rstd must be contiguous, in fp32")
    require(weight is not None or not wanted[1], "the fused norm has no weight to give a gradient for")
    inverse = inverse.view(*states.shape[: -len(shape)], *[1] * len(shape))
    normal, scaled = wide * inverse, upstream if weight is None else upstream * factor
    of_states = (scaled - normal * (scaled * normal).mean(dimensions, keepdim=True)) * inverse
    return (
        of_states.to(states.dtype) if wanted[0] else None,
        (upstream * normal).view(-1, *shape).sum(0).to(states.dtype) if wanted[1] else None,
    )
