"""The streamed file, as the safetensors library reads it."""

import hashlib

import pytest
import torch
from safetensors.torch import load_file

from looptrain.model.stored import files
from looptrain.model.stored.files import DTYPES
from looptrain.runs.checkpoints import shards as tensor_file

GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_the_library_reads_back_every_type_and_shape(tmp_path, monkeypatch, device):
    for module in tensor_file, files:
        monkeypatch.setattr(module, "PIECE_BYTES", 10)
    values = torch.arange(15.0, device=device).reshape(3, 5)
    tensors = {str(dtype): values.to(dtype) for dtype in reversed(DTYPES.values())}
    tensors |= {
        "scalar": values[1, 2],
        "no rows": values[:0],
        "transposed": values.T,
        "strided": values[:, 1],
        "shared/é": values,
    }
    file = tmp_path / "x.safetensors"
    assert tensor_file.write_tensors(file, tensors) == hashlib.sha256(file.read_bytes()).hexdigest()
    torch.testing.assert_close(load_file(file, device), tensors, rtol=0, atol=0)
