import pytest
import torch

from tests.reference import relative_error
from tests.runs import curve, final_weights

QLORA = {"lora.rank": 4, "model.quantization": "nf4"}


def assert_same_run(found, expected):
    """The losses and the gradients' norms agree, and so does an adapter, which holds the gradients."""
    folders = found.train.output_dir, expected.train.output_dir
    for key in "train/loss", "train/grad_norm", "eval/loss":
        first, second = (curve(folder, key) for folder in folders)
        assert first == pytest.approx(second, rel=1e-4, abs=1e-6), (folders[0], key)
    assert min(curve(folders[1], "train/grad_norm")) > 0
    first, second = map(final_weights, folders)
    names = [name for name in second if "lora_B" in name] or list(second)
    first, second = (torch.cat([each[name].flatten() for name in names]) for each in (first, second))
    assert relative_error(first, second) < 1e-4, folders[0]
