import pytest
import torch

from looptrain.config.schema import ModelConfig
from looptrain.errors import InputError
from looptrain.model.quantization import loading_options
from looptrain.runtime import device, memory
from looptrain.runtime.device import Hardware, choose

A100, T4 = Hardware(cuda_capability=(8, 0)), Hardware(cuda_capability=(7, 5), flash_attention=True)
H100 = Hardware(cuda_capability=(9, 0), flash_attention=True, cpu_bf16=True)


@pytest.mark.parametrize(
    ("hardware", "wanted", "expected"),
    [
        (Hardware(), {}, "cpu fp32 sdpa"),
        (Hardware(cpu_bf16=True), {}, "cpu bf16 sdpa"),
        (Hardware(mps=True, cpu_bf16=True), {}, "mps fp32 sdpa"),
        (Hardware(mps=True), {"precision": "bf16"}, "mps bf16 sdpa"),
        (Hardware(mps=True, mps_bf16=True), {}, "mps bf16 sdpa"),
        (A100, {}, "cuda bf16 sdpa"),
        (T4, {}, "cuda fp16 sdpa"),
        (H100, {}, "cuda bf16 flash_attention_2"),
        (H100, {"precision": "fp32"}, "cuda fp32 sdpa"),
        (H100, {"device": "cpu"}, "cpu bf16 sdpa"),
        (H100, {"attention": "eager"}, "cuda bf16 eager"),
    ],
)
def test_the_choice(hardware, wanted, expected):
    placement = choose(hardware, **wanted)
    assert f"{placement.device.value} {placement.precision.value} {placement.attention.value}" == expected


@pytest.mark.parametrize(
    ("hardware", "wanted", "key"),
    [
        (Hardware(), {"device": "cuda"}, "train.device"),
        (A100, {"device": "mps"}, "train.device"),
        (T4, {"precision": "bf16"}, "train.precision"),
        (T4, {"attention": "flash_attention_2"}, "model.attention.*capability"),
        (A100, {"attention": "flash_attention_2"}, "model.attention.*flash-attn"),
    ],
)
def test_what_cannot_work_is_refused(hardware, wanted, key):
    with pytest.raises(InputError, match=key):
        choose(hardware, **wanted)


@pytest.mark.parametrize("rank", [0, 1])
def test_each_rank_loads_a_quantized_model_whole_onto_its_own_gpu(rank):
    gpu = torch.device("cuda", rank)
    assert loading_options(ModelConfig(name="m", quantization="nf4"), torch.bfloat16, gpu)["device_map"] == {
        "": gpu
    }


@pytest.mark.parametrize(("held", "releases"), [(50, 0), (90, 1)])
def test_mps_memory_is_read_and_released_when_short(monkeypatch, held, releases):
    released, mps = [], torch.device("mps")
    for name, value in {"driver_allocated": held, "current_allocated": 30, "recommended_max": 100}.items():
        monkeypatch.setattr(torch.mps, f"{name}_memory", lambda value=value: value)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: released.append(1))
    memory.release_cache_if_short(mps)
    assert (memory.memory_in_use(mps), memory.free_bytes(mps), len(released)) == ((30, held), 70, releases)


def test_a_real_failure_to_allocate_is_recognized():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert memory.is_out_of_memory(caught.value)
    assert not memory.is_out_of_memory(RuntimeError("shapes do not match"))


@pytest.mark.parametrize(
    ("message", "is_memory"),
    [
        ("Invalid buffer size: 18.00 GB", True),
        ("MPS backend out of memory (MPS allocated: 9.00 GB)", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("could not create a primitive", True),
        ("could not create a primitive descriptor for the matmul primitive", False),
    ],
)
def test_the_words_that_mean_out_of_memory(message, is_memory):
    assert memory.is_out_of_memory(RuntimeError(message)) is is_memory


def test_a_flash_attn_that_was_built_for_another_torch_is_not_used(monkeypatch, tmp_path):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(device, "gpu_fault", lambda: None)
    for name, value in {"is_available": True, "device_count": 1, "get_device_capability": (9, 0)}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    attention = choose(device.detect()).attention
    assert attention.value == "sdpa" and "undefined symbol" in attention.reason
