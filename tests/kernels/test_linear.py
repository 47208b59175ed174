"""Each way of taking a product on AMD's processors, against `F.linear`."""

import pytest
import torch
import torch.nn.functional as F

from looptrain.kernels import linear as module
from tests.model.test_fast_paths import assert_equals_stock, build
from tests.reference import example


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("has_avx512", [False, True])
@pytest.mark.parametrize("rows", [1, 2, 33, 300])
@torch.no_grad()
def test_any_number_of_rows(monkeypatch, has_avx512, rows):
    monkeypatch.setattr(module, "_IS_AMD", True)
    monkeypatch.setattr(module, "_CPU", {"avx512_f": has_avx512})
    inputs, weight, bias = torch.randn(1, rows, 256), torch.randn(300, 256), torch.randn(300)
    for arguments in (weight, bias), (weight, None), (weight.T.contiguous().T, None):
        found = module.linear(inputs, *arguments)
        assert found.is_contiguous()
        torch.testing.assert_close(found, F.linear(inputs, *arguments), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("has_avx512", [False, True])
def test_an_adapter_on_a_large_head_trains_on_few_targets(monkeypatch, has_avx512):
    monkeypatch.setattr(module, "_IS_AMD", True)
    monkeypatch.setattr(module, "_CPU", {"avx512_f": has_avx512})
    policy = build("llama", {"targets": ["q_proj", "lm_head"]}, vocab_size=2048)
    assert_equals_stock(policy, [example(range(10, 20))], "tree")
