"""Each way of taking a product on AMD's processors, against `F.linear`."""

import pytest
import torch
import torch.nn.functional as F

from looptrain.kernels import linear as module
from looptrain.model.policy import PACKED
from tests.model.test_fast_paths import assert_equals_stock, build, fast
from tests.reference import branching_examples, example, relative_error


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("has_avx512", [False, True])
@pytest.mark.parametrize("rows", [1, 2, 33, 300])
@torch.no_grad()
def test_any_number_of_rows(monkeypatch, has_avx512, rows):
    monkeypatch.setattr(module, "IS_AMD", True)
    monkeypatch.setattr(module, "_CPU", {"avx512_f": has_avx512})
    inputs, weight, bias = torch.randn(1, rows, 256), torch.randn(300, 256), torch.randn(300)
    for arguments in (weight, bias), (weight, None), (weight.T.contiguous().T, None):
        found = module.linear(inputs, *arguments)
        assert found.is_contiguous()
        torch.testing.assert_close(found, F.linear(inputs, *arguments), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("has_avx512", [False, True])
def test_an_adapter_on_a_large_head_trains_on_few_targets(monkeypatch, has_avx512):
    monkeypatch.setattr(module, "IS_AMD", True)
    monkeypatch.setattr(module, "_CPU", {"avx512_f": has_avx512})
    monkeypatch.setattr(module, "MAX_PACKED_BYTES", 0)
    policy = build("llama", {"targets": ["q_proj", "lm_head"]}, vocab_size=2048)
    assert_equals_stock(policy, [example(range(10, 20))], "tree")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_packed_weights_give_the_plain_ones_loss_and_gradient(monkeypatch, dtype, tolerance):
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bf16 on this CPU")
    monkeypatch.setattr(module, "IS_AMD", True)
    monkeypatch.setattr(module, "MIN_PACKED_VALUES", 0)
    policy, outcomes = build("qwen2", {}, dtype), []
    for paths in [path for path in policy.possible_paths() if path != PACKED], policy.possible_paths():
        policy.use_paths(paths)
        outcomes.append(fast(policy, branching_examples(), "tree"))
    made = [copy is not None for copy in policy._packed.copies[policy.model.lm_head.weight]]
    assert made == [True] * (2 if dtype == torch.bfloat16 else 1)
    assert outcomes[1][0] == pytest.approx(outcomes[0][0], rel=tolerance / 10)
    assert relative_error(outcomes[1][1], outcomes[0][1]) < tolerance


def test_packed_weights_take_little_of_the_memory(monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)

    def copies(gigabytes, memory):
        monkeypatch.setattr(module, "host_bytes", lambda: memory * 1e9)
        return module.copies_that_fit(gigabytes * 1e9, torch.bfloat16, torch.device("cpu"))

    assert [copies(0.27, 20), copies(0.72, 20), copies(2.5, 200), copies(0.27, 2)] == [2, 1, 0, 0]
