"""Sees every call that Python makes: reports devices, moves tensors, and refuses what CUDA refuses."""

from contextlib import nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tests.simulated_gpu.memory import is_cuda, on_device, on_host, tensors
from tests.simulated_gpu.state import CUDA, HALF, require, setting, thread
from tests.simulated_gpu.waits import cross, wait

_CUSTOM_OPERATORS = torch._library.custom_ops.OPDEFS
_SHOWN = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_MAY_MIX = {"_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as", "__set__", "set_"}
_MAY_MIX |= {"grad", "backward"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
# These give Python a value, or have a result whose shape depends on values.
_WAITS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__format__", "__repr__"}
_WAITS |= {"__contains__", "equal", "allclose", "is_nonzero", "nonzero", "argwhere", "masked_select"}
_WAITS |= {"unique", "unique_consecutive", "bincount"}
# CUDA's autocast runs these in fp32, and the CPU's does not. See ATen/autocast_mode.h.
_FP32 = {"exp", "expm1", "log", "log1p", "log2", "log10", "reciprocal", "rsqrt", "pow", "__pow__", "softplus"}
_FP32 |= {"layer_norm", "group_norm", "logsumexp", "softmax", "log_softmax", "cumsum", "cumprod", "sum"}
_FP32 |= {"prod", "norm", "linalg_vector_norm"}
if torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA"):  # not in torch 2.11
    _FP32.add("rms_norm")


def python_body(operator):
    """The function behind a `torch.library.custom_op`, which is simulated like any other code."""
    name = getattr(operator, "_name", None)
    if name is None or name.startswith("aten::"):  # nearly every call, and the look-up is slow
        return None
    return getattr(_CUSTOM_OPERATORS.get(name), "_init_fn", None)


def simulated(function):
    """PyTorch leaves a mode while it handles a call, so code that it calls back must enter the mode again."""

    def call(*args, **kwargs):
        modes = torch.overrides._get_current_function_mode_stack()
        with nullcontext() if any(isinstance(mode, Calls) for mode in modes) else Calls():
            return function(*args, **kwargs)

    return call


class Calls(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if torch.compiler.is_dynamo_compiling():  # these tensors have no storage yet
            return function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if name == "__get__":
            shown = _SHOWN.get(getattr(function.__self__, "__name__", ""))
            return shown if shown is not None and on_device(args[0]) else function(*args)
        kwargs = dict(kwargs or {})
        if name in ("to", "cuda", "cpu", "type_as") and isinstance(args[0], torch.Tensor):
            return _move(args[0], name, args[1:], kwargs)
        if name == "pin_memory":
            require(not on_device(args[0]), "cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
            return args[0].clone()
        if name == "record_stream":
            return None
        if name in ("device", "_parse_to", "dim", "size", "stride", "numel", "__len__", "is_contiguous"):
            return function(*args, **kwargs)
        if (
            name == "copy_"
            and thread.stream
            and not thread.capture
            and on_device(args[0]) != on_device(args[1])
        ):
            thread.stream.copies.append(lambda: _call(function, name, args, kwargs))
            return args[0]
        return _call(function, name.partition(".")[0], args, kwargs)


def _call(function, name, args, kwargs):
    given = tensors(*args, *kwargs.values())
    there = any(map(on_device, given))
    kwargs.pop("pin_memory", None)
    target = None if kwargs.get("device") is None else is_cuda(kwargs["device"])
    ends_there = there if target is None else target
    if (name == "new_tensor" and ends_there) or (name in ("tensor", "as_tensor", "asarray") and target):
        return _move(function(*args, **kwargs | {"device": "cpu"}), "cuda", (), {})
    if target:
        kwargs["device"] = "cpu"
    if (generator := kwargs.get("generator")) is not None:
        _check_generator(generator, ends_there)
    if there and not python_body(function):
        _check(name, args, kwargs, given)
        if name in _FP32 and torch.is_autocast_enabled("cpu") and kwargs.get("dtype") is None:
            args, kwargs = tree_map_only(
                torch.Tensor, lambda each: each.float() if each.dtype in HALF else each, (args, kwargs)
            )
    before = thread.target, thread.on_device  # `setting` would slow every call down
    thread.target, thread.on_device = target, there
    try:
        return function(*args, **kwargs)
    finally:
        thread.target, thread.on_device = before


def _move(tensor, name, args, kwargs):
    """`to`, `cuda`, `cpu` and `type_as`."""
    copy, layout = kwargs.pop("copy", False), kwargs.pop("memory_format", torch.preserve_format)
    if name in ("cuda", "cpu"):
        device, dtype, non_blocking = name, None, kwargs.get("non_blocking", False)
    elif args and isinstance(args[0], torch.Tensor):
        device = CUDA if on_device(args[0]) else args[0].device
        dtype, non_blocking = args[0].dtype, kwargs.get("non_blocking", False)
    else:
        args = [CUDA if type(value) is int else value for value in args[:1]] + list(args[1:])
        if type(kwargs.get("device")) is int:
            kwargs["device"] = CUDA
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    there, to_meta = on_device(tensor), str(device) == "meta"
    target = there if device is None else is_cuda(device)
    crosses = target != there
    if crosses and not to_meta:
        cross(non_blocking)
    if not (crosses or copy or to_meta) and dtype in (None, tensor.dtype) and layout == torch.preserve_format:
        return tensor
    with setting(target=target):
        real = "cpu" if target else device or tensor.device
        moved = torch._C.TensorBase.to(
            tensor, real, dtype or tensor.dtype, copy=copy or crosses, memory_format=layout
        )
    if crosses and moved.grad_fn:  # the gradient crosses back
        moved.grad_fn.register_hook(lambda grads, _: (grads[0].to("cpu" if target else CUDA),))
    return moved


def _check_generator(generator, there):
    kind = generator.device.type
    require((kind == "cuda") == there, f"Expected another device type for generator but found '{kind}'")
    require(
        not (there and thread.capture) or generator in thread.capture.generators,
        "a generator must be registered with the graph before it is used while capturing",
    )


def _check(name, args, kwargs, given):
    """For a call with a tensor on the device."""
    if name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu(). (simulated)")
    if name in ("copy_", "_foreach_copy_"):
        if any(map(on_host, given)):
            cross(kwargs.get("non_blocking") or (len(args) > 2 and args[2]))
        return
    mixes = any(tensor.dim() and on_host(tensor) for tensor in given)
    if name in _INDEXING:
        _check_indexing(name, args, mixes)
    elif mixes and name not in _MAY_MIX and not name.endswith("_like") and not name.startswith("new_"):
        require(False, f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {name}")
    elif (
        name in _WAITS
        or (name == "where" and len(given) == len(args) == 1)
        or (name == "repeat_interleave" and _repeats_by_tensor(args, kwargs, given))
    ):
        wait()


def _repeats_by_tensor(args, kwargs, given):
    is_alone = len(args) == 1 and "repeats" not in kwargs
    return (len(given) > 1 or is_alone) and kwargs.get("output_size") is None


def _check_indexing(name, args, mixes):
    indexed, index, *value = args[:3]
    indices = tensors(index)
    require(
        on_device(indexed) or not any(each.dim() and on_device(each) for each in indices),
        "indices should be either on cpu or on the same device as the indexed tensor",
    )
    require(
        not indices or all(on_device(each) == on_device(indexed) for each in tensors(value) if each.dim()),
        f"Expected all tensors to be on the same device in {name}",
    )
    parts = index if isinstance(index, tuple) else (index,)
    has_mask = any(each.dtype == torch.bool for each in indices)
    puts_a_number = bool(value) and not (isinstance(value[0], torch.Tensor) and on_device(value[0]))
    if puts_a_number and has_mask and len(indices) == 1 and not mixes:
        return  # this becomes `masked_fill_`
    is_copied = mixes or any(isinstance(part, list) for part in parts) or (puts_a_number and indices)
    if is_copied or has_mask or any(not each.dim() for each in indices):
        wait()
