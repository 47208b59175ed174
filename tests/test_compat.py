"""The differences between library versions. Run as a module, this is one rank of the FSDP test."""

import copy
import importlib.metadata
import sys
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from looptrain import InputError
from looptrain.compat import import_bitsandbytes, missing_library, require, reset_fsdp
from tests import forks
from tests.runs import free_port

pytestmark = pytest.mark.oldest
FAILURES = [(where, layer) for where in ("forward", "backward") for layer in (0, 1, 2)]


@pytest.mark.parametrize(
    ("installed", "enough"),
    [("5.9.0", False), ("5.17.3", False), ("5.18.0.dev0", True), ("5.18.0+cpu", True), ("10.0", True)],
)
def test_versions_are_compared_as_numbers(monkeypatch, installed, enough):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: installed)
    assert (missing_library("This", "transformers", "5.18") is None) == enough


def test_a_refusal_names_the_feature_both_versions_and_the_remedy():
    with pytest.raises(InputError) as refusal:
        require("Flying", "torch", "99.1")
    assert str(refusal.value) == (
        f"Flying needs torch 99.1 or newer, and {importlib.metadata.version('torch')} is installed. "
        'Run `pip install "torch>=99.1"`.'
    )


def test_fsdp_gives_the_right_gradient_after_a_failed_pass():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launch, f"--master-port={free_port()}", "-m", "tests.test_compat"]
    ranks = forks.run(command)
    assert ranks.returncode == 0, ranks.stderr
    assert ranks.stdout.count("recovered") == 2 * 2 * len(FAILURES)


class Layer(nn.Module):
    """It can fail between its two products, when one of them has its gradient and the other has not."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.fails_in = nn.Linear(6, 6), nn.Linear(6, 6), None

    def forward(self, inputs):
        middle = self.first(inputs).tanh()
        self.fail("forward")
        middle.register_hook(lambda _: self.fail("backward"))
        return self.second(middle)

    def fail(self, where):
        if self.fails_in == where:
            raise torch.OutOfMemoryError(where)


class Stack(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.head, self.recompute = nn.Linear(6, 4), recompute

    def forward(self, hidden):
        for layer in self.layers:
            hidden = checkpoint(layer, hidden, use_reentrant=False) if self.recompute else layer(hidden)
        return self.head(hidden).square().sum()


def fail_and_recover(recompute):
    torch.manual_seed(0)
    plain, rows = Stack(recompute), torch.randn(2, 5, 6)
    sharded, mesh = copy.deepcopy(plain), init_device_mesh("cpu", (2,))
    for module in [*sharded.layers, sharded]:
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    own = rows[torch.distributed.get_rank()]
    reset_fsdp(sharded)  # a pass can fail before it reaches the model
    for where, layer in FAILURES:
        sharded.layers[layer].fails_in = where
        with pytest.raises(torch.OutOfMemoryError, match=where):
            sharded(own).backward()
        sharded.layers[layer].fails_in = None
        reset_fsdp(sharded)
        assert all(isinstance(weight, DTensor) for weight in sharded.parameters())
        # The weights change, so that a gathered copy left from the failed pass would show.
        for model in plain, sharded:
            model.zero_grad()
            with torch.no_grad():
                for weight in model.parameters():
                    weight.mul_(1.05)
        sharded(own).backward()
        (plain(rows) / 2).backward()
        torch.testing.assert_close(
            {name: weight.grad.full_tensor() for name, weight in sharded.named_parameters()},
            {name: weight.grad for name, weight in plain.named_parameters()},
        )
        print("recovered", flush=True)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    for recompute in False, True:
        fail_and_recover(recompute)
    torch.distributed.destroy_process_group()


def test_bitsandbytes_is_imported_without_the_package_that_fetches_kernels(tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text(
        "try:\n    import kernels\nexcept ImportError:\n    kernels = None\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with patch.dict(sys.modules, kernels=sys):
        sys.modules.pop("bitsandbytes", None)
        import_bitsandbytes()
        assert sys.modules["bitsandbytes"].kernels is None and sys.modules["kernels"] is sys
