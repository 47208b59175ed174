"""PyTorch's process-wide settings during a run and after it. CUDA's and MPS's functions are stand-ins."""

import platform

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

import looptrain
from looptrain.kernels.decoder_layers import DecoderLayers
from looptrain.kernels.tree_scope import TreeScope
from looptrain.rollouts.generate import generate
from looptrain.rollouts.sampling import GREEDY, Request
from looptrain.runs import result
from looptrain.runs.stored import StoredRun
from looptrain.runtime import processes
from looptrain.runtime import torch_settings as backends
from looptrain.runtime.device import Hardware
from tests import faults
from tests.runs import LORA
from tests.tiny import make_model

pytestmark = pytest.mark.oldest

CPU, MPS = torch.device("cpu"), torch.device("mps")


def test_the_callers_settings_and_accelerator_come_back(tiny_run):
    AcceleratorState._reset_state(reset_partial_state=True)
    own = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=4)
    torch.set_float32_matmul_precision("medium")
    try:
        looptrain.train(tiny_run({"train.max_steps": 1}))
        assert torch.get_float32_matmul_precision() == "medium"
        assert (own.mixed_precision, own.gradient_accumulation_steps) == ("bf16", 4)
        assert torch.backends.cuda.cudnn_sdp_enabled()
    finally:
        torch.set_float32_matmul_precision("highest")
        AcceleratorState._reset_state(reset_partial_state=True)


def test_tf32_spares_the_rotary_angles_and_ends_with_the_run():
    model, seen = make_model(), {}
    with backends.training_settings(CPU):
        backends.allow_tf32(model)
        for name in "rotary_emb", "norm":
            getattr(model.model, name).register_forward_pre_hook(
                lambda *_, name=name: seen.update({name: torch.get_float32_matmul_precision()})
            )
        model(torch.tensor([[3, 4]]))
    assert seen == {"rotary_emb": "highest", "norm": "high"}
    assert not torch.backends.cuda.matmul.allow_tf32


def test_cudnn_attention_is_off_in_training_and_in_generation(tiny_run):
    enabled = []

    def note(_, outcome):
        enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
        return outcome

    with faults.during(1, 0, note):
        looptrain.train(tiny_run({"train.max_steps": 1}))
    model = make_model()
    model.register_forward_pre_hook(lambda *_: note(None, None))
    generate(model, [Request([3, 4], 1)], [], GREEDY)
    assert enabled == [False, False]


def test_mps_gets_a_cap_on_its_memory_unless_the_user_set_one(monkeypatch):
    caps = []
    monkeypatch.setattr(torch.mps, "set_per_process_memory_fraction", caps.append)
    with backends.training_settings(MPS):
        assert caps == [1.0]
    monkeypatch.setenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", "0.0")
    with backends.training_settings(MPS):
        assert caps == [1.0, 1.7]


@pytest.mark.parametrize(
    ("system", "release", "expected"),
    [
        ("Windows", "11", [0.485, 1]),
        ("Linux", "6.6-microsoft-standard-WSL2", [0.485, 1]),
        ("Linux", "6.8", []),
    ],
)
def test_windows_gets_a_cap_at_the_gpus_free_memory(monkeypatch, system, release, expected):
    caps = []
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "release", lambda: release)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, _: caps.append(share))
    answers = {"get_per_process_memory_fraction": 1.0, "mem_get_info": (3, 8), "memory_reserved": 1}
    for name, value in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    with backends.training_settings(torch.device("cuda", 0)):
        pass
    assert caps == pytest.approx(expected)


@pytest.mark.parametrize(
    ("release", "variable", "is_supported", "expected"),
    [
        ("6.8", None, True, ["True"]),
        ("6.8", None, False, ["True", "False"]),
        ("6.8", "PYTORCH_ALLOC_CONF", True, []),
        ("6.8", "PYTORCH_CUDA_ALLOC_CONF", True, []),
        ("6.6-microsoft-standard-WSL2", None, True, []),
    ],
)
def test_segments_are_expandable_during_a_run(monkeypatch, release, variable, is_supported, expected):
    calls, configure = [], torch._C._accelerator_setAllocatorSettings

    def allocate(*_, **__):
        if not is_supported:
            raise RuntimeError("CUDA driver error: operation not supported")

    for name in backends._ALLOCATOR_VARIABLES:
        monkeypatch.setenv(name, "max_split_size_mb:64" if name == variable else "")
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "release", lambda: release)
    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(
        torch._C, "_accelerator_setAllocatorSettings", lambda text: calls.append(text) or configure(text)
    )
    answers = {"get_per_process_memory_fraction": 1.0, "mem_get_info": (3, 8), "memory_reserved": 1}
    for name, value in (answers | {"set_per_process_memory_fraction": None}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    for _ in range(2):
        calls.clear()
        with backends.training_settings(torch.device("cuda", 0)):
            assert calls == [f"expandable_segments:{each}" for each in expected]
        assert calls[len(expected) :] == (["expandable_segments:False", ""] if expected else [])


def test_a_checkpointed_layer_draws_the_same_mask_on_mps(monkeypatch):
    """The stand-in for MPS's generator is one that `torch.utils.checkpoint` knows nothing of."""
    generator = torch.Generator()
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda _: generator.get_state())
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, _: generator.set_state(state))

    def gradient(device, checkpointed):
        model = make_model().train()
        for layer in model.model.layers:
            layer.mlp.register_forward_hook(
                lambda _, __, output: output * (torch.rand(output.shape, generator=generator) > 0.5)
            )
        DecoderLayers(model, TreeScope(), device).checkpointed = checkpointed
        generator.manual_seed(0)
        tokens = torch.arange(3, 12)[None]
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        return model.model.embed_tokens.weight.grad, generator.get_state()

    torch.testing.assert_close(gradient(MPS, 2), gradient(MPS, 0))
    assert not torch.allclose(gradient(CPU, 2)[0], gradient(CPU, 0)[0])


def test_an_8_bit_optimizer_is_refused_on_mps(tiny_run, monkeypatch):
    monkeypatch.setattr(processes, "detect", lambda: Hardware(mps=True))
    with pytest.raises(looptrain.InputError, match="no kernel for MPS.*adafactor"):
        looptrain.train(tiny_run({"train.device": "mps", "train.optimizer": "adamw_8bit"}))


def test_a_result_is_never_loaded_with_flash_attn_which_cannot_run_on_the_cpu(tiny_run, monkeypatch):
    run = looptrain.train(tiny_run(LORA, {"train.max_steps": 1, "train.precision": "bf16"}))
    load = result.load_model
    monkeypatch.setattr(result, "detect", lambda: Hardware(cuda_capability=(9, 0), flash_attention=True))
    monkeypatch.setattr(result, "load_model", lambda *given, **named: load(*given[:-1], CPU, **named))
    assert result.load_result(StoredRun(run.output_dir)).model.config._attn_implementation == "sdpa"
