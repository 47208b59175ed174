"""A GPU that PyTorch cannot use. `nvidia-smi` and CUDA's answers are stand-ins."""

import os

import pytest
import torch

import looptrain
from looptrain.runtime.device import gpu_fault

AUTO = {"train.device": "auto", "train.max_steps": 1}


@pytest.fixture
def old_driver(monkeypatch, tmp_path):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'NVIDIA A10, 535.104'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", refuse)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_an_old_driver_is_an_error_with_the_install_line(old_driver, tiny_run, tmp_path, device):
    words = r"A10 with driver 535\.104.*CUDA 13\.0.*too old.*uv pip install .*--torch-backend auto"
    with pytest.raises(looptrain.InputError, match=words):
        looptrain.train(tiny_run({"train.device": device}))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("setting", "environment"),
    [({"train.device": "cpu"}, {}), ({}, {"ACCELERATE_USE_CPU": "true"}), ({}, {"CUDA_VISIBLE_DEVICES": ""})],
)
def test_it_is_no_error_where_the_cpu_was_asked_for(
    old_driver, tiny_run, monkeypatch, capsys, setting, environment
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert looptrain.train(tiny_run(AUTO, setting)).summary["choices"]["device"]["value"] == "cpu"
    assert "A10" not in capsys.readouterr().err


def test_a_cpu_build_beside_a_gpu_trains_with_a_warning(old_driver, tiny_run, monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert looptrain.train(tiny_run(AUTO)).status == "finished"
    assert "warning: training on the CPU: this machine has NVIDIA A10" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capability", "built", "backend"),
    [
        ((7, 0), ["sm_75", "sm_80", "sm_90", "compute_90"], "cu126"),
        ((12, 0), ["sm_50", "sm_80", "sm_90"], "auto"),
        ((8, 9), ["sm_75", "sm_86", "sm_90"], None),
        ((12, 0), ["sm_90", "compute_90"], None),
    ],
)
def test_a_build_without_kernels_for_this_gpu(monkeypatch, capability, built, backend):
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_name": "a card",
        "get_device_capability": capability,
        "get_arch_list": built,
    }
    for name, value in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    fault = gpu_fault()
    assert fault is None if backend is None else fault.endswith(f"--torch-backend {backend}")
