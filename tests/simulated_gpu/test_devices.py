"""Planted faults of placement, and the counts of launches, waits and memory."""

import importlib.util
import json
import os
import subprocess
import threading
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from tests.runs import ROOT

pytestmark = pytest.mark.usefixtures("counts")


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def launched(counts, call):
    before = Counter(counts.operators)
    call()
    return dict(counts.operators - before)


def waited(counts, call):
    before = counts.waits.total()
    call()
    return counts.waits.total() - before


FAULTS = {
    "a sum": (lambda: ones(4) + torch.ones(4), "same device"),
    "an index": (lambda: torch.ones(4)[torch.tensor([0], device="cuda")], "indices"),
    "a layer": (lambda: torch.nn.Linear(4, 4)(ones(4)), "same device"),
    "numpy": (lambda: ones(4).numpy(), "numpy"),
    "a generator": (lambda: torch.rand(2, device="cuda", generator=torch.Generator()), "generator"),
    "out_dtype on the host": (lambda: torch.mm(*[torch.ones(2, 2).half()] * 2, torch.float32), "'CPU'"),
    "a narrower out_dtype": (lambda: torch.mm(ones(2, 2), ones(2, 2), torch.float16), "out_dtype"),
    "two dtypes": (lambda: torch.bmm(ones(1, 2, 2).half(), ones(1, 2, 2), torch.float32), "same"),
    "a third dtype": (
        lambda: torch.addmm(ones(2, 2).double(), *[ones(2, 2).half()] * 2, torch.float32),
        "self dtype",
    ),
    "a norm of two dtypes": (
        lambda: torch.ops.aten._fused_rms_norm(ones(2, 8).half(), [8], ones(8), 1e-6),
        "scalar type",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_refuses_what_cuda_refuses(fault):
    call, words = FAULTS[fault]
    with pytest.raises((RuntimeError, TypeError), match=words):
        call()


def test_gradients_and_other_threads_are_on_the_card():
    layer, found = torch.nn.Linear(4, 4).cuda(), []
    layer(ones(4)).sum().backward()
    assert layer.weight.grad.is_cuda and not layer.weight.grad.cpu().is_cuda
    worker = threading.Thread(target=lambda: found.append(layer(ones(4)).device.type))
    worker.start()
    worker.join()
    assert found == ["cuda"]


def test_memory_runs_out_and_comes_back(memory_limit):
    memory_limit(6000)
    held = ones(1024)
    with pytest.raises(torch.OutOfMemoryError):
        held + 1
    del held
    assert ones(1024).is_cuda


@pytest.mark.parametrize(
    ("keeping", "kept"), [(torch.enable_grad, 4096), (lambda: torch.autograd.graph.save_on_cpu(True), 0)]
)
def test_what_backward_needs_takes_memory(counts, keeping, kept):
    leaf = ones(1024, requires_grad=True)
    before = counts.allocated
    with keeping():
        total = (leaf + 1).sin().sum()
    assert counts.allocated - before == kept + 4
    total.backward()
    assert leaf.grad.is_cuda


WAITS = {
    "item": (lambda x: x.sum().item(), 1),
    "a mask": (lambda x: x[x > 0], 1),
    "a list as an index": (lambda x: x[[0, 1]], 1),
    "a new tensor": (lambda x: torch.tensor([1], device="cuda"), 1),
    "a copy": (lambda x: x.copy_(torch.ones(4)), 1),
    "copies": (lambda x: torch._foreach_copy_([x], [torch.ones(4)]), 1),
    "a number put at indices": (lambda x: x.__setitem__(x.long(), 1), 1),
    "a number put under a mask": (lambda x: x.__setitem__(x > 0, 1), 0),
    "a number put in a slice": (lambda x: x.__setitem__(slice(2), 1), 0),
    "a pinned copy": (lambda x: torch.ones(1).pin_memory().to("cuda", non_blocking=True), 0),
}


@pytest.mark.parametrize("case", WAITS)
def test_waits(counts, case):
    (call, expected), x = WAITS[case], ones(4)
    assert waited(counts, lambda: call(x)) == expected


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_launches_do_not_depend_on_the_mode(counts, mode):
    x, weight = ones(3, 4), ones(5, 4)
    with mode():
        found = launched(counts, lambda: F.linear(x, weight).T.reshape(-1).view(3, 5).unsqueeze(0).half())
    assert found == {"mm": 1, "clone": 1, "_to_copy": 1}


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("trained", [False, True])
def test_a_norm_is_one_launch_where_the_dtypes_agree(counts, trained):
    x = ones(3, 8, dtype=torch.float16, requires_grad=True)
    weight, outputs, grad = ones(8, dtype=torch.float16, requires_grad=trained), [], ones(3, 8).half()
    assert launched(counts, lambda: outputs.append(F.rms_norm(x, [8], weight))) == {"_fused_rms_norm": 1}
    backward = launched(counts, lambda: torch.autograd.grad(outputs, [x, weight][: 1 + trained], grad))
    assert backward == {"_fused_rms_norm_backward": 1 + trained}
    mixed = launched(counts, lambda: F.rms_norm(x, [8], ones(8)))
    assert "_fused_rms_norm" not in mixed and len(mixed) > 4


def test_autocast_is_cudas():
    x = ones(2, 8).half()
    with torch.autocast("cuda", torch.float16):
        assert x.softmax(-1).dtype == torch.float32 and (x.float() @ x.T).dtype == torch.float16
        widens = torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")
        assert F.rms_norm(x, [8], x[0]).dtype == (torch.float32 if widens else torch.float16)


def test_copies_go_together_only_with_one_layout(counts):
    sources, targets = ([ones(2, 3, dtype=dtype) for _ in range(65)] for dtype in (None, torch.float16))
    assert launched(counts, lambda: torch._foreach_copy_(targets, sources)) == {"_foreach_copy_": 2}
    sources[0] = ones(3, 2).T
    assert launched(counts, lambda: torch._foreach_copy_(targets, sources)) == {"_foreach_copy_": 65}


@pytest.mark.cards("h100", "t4")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_grouped_products_wait_and_loop_except_in_bf16_on_an_h100(card, counts, dtype):
    rows, weights = ones(6, 8, dtype=dtype), ones(3, 8, 8, dtype=dtype)
    ends = torch.tensor([1, 4, 6], dtype=torch.int32, device="cuda")
    found = [each(counts, lambda: F.grouped_mm(rows, weights, offs=ends)) for each in (waited, launched)]
    is_fused = (card.simulated, dtype) == ("h100", torch.bfloat16)
    assert found == ([0, {"_grouped_mm": 1}] if is_fused else [1, {"_grouped_mm": 3}])


@pytest.mark.cards("h100", "t4")
def test_only_the_h100_has_native_bf16(card, counts):
    x, before = ones(2, 2, dtype=torch.bfloat16), counts.emulated_bf16
    assert (x @ x).tolist() == [[2, 2]] * 2 and torch.cuda.is_bf16_supported()
    assert torch.cuda.is_bf16_supported(including_emulation=False) == (card.simulated == "h100")
    assert counts.emulated_bf16 - before == (card.simulated == "t4")


def test_cuda_has_started_and_triton_is_absent():
    assert torch.cuda.is_initialized() and importlib.util.find_spec("triton") is None


@pytest.mark.cards("t4")
def test_the_command_line_runs_a_module_on_the_card_and_reports_its_counts(card, tmp_path):
    (tmp_path / "program.py").write_text("import torch; print(torch.ones(2, device='cuda').sum().item())")
    command = [*card.python, "--report", tmp_path / "counts.json", "-m", "program"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert float(printed) == 2 and json.loads((tmp_path / "counts.json").read_text())["waits"] == 1
