"""The sampler against Transformers' own `generate`, one prompt at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from looptrain.config.schema import LoraConfig, TrainConfig
from looptrain.doctor import tiny
from looptrain.errors import InputError
from looptrain.inference import sampler as sampler_module
from looptrain.inference.probe import probed_sampler
from looptrain.inference.result import inference_sampler
from looptrain.inference.sampling import Sampling
from looptrain.kernels.decode_cache import DecodeCache
from looptrain.model.lora import add_adapter
from looptrain.model.policy import Policy
from looptrain.runtime.processes import distributed_job
from tests.tiny import ARCHITECTURES, VOCABULARY, make_model

STOPS = list(range(2, VOCABULARY, 9))  # so many that the answers differ in length
CPU = torch.device("cpu")


@pytest.fixture
def processes():
    with distributed_job(TrainConfig(device="cpu", precision="fp32")) as joined:
        yield joined


def prompts(shared=70):
    """With a prefix that crosses a scan's chunk, a repeat, and one that is the start of another."""
    draw = np.random.default_rng(0)
    prefix = draw.integers(3, VOCABULARY, shared).tolist()
    rows = [prefix + draw.integers(3, VOCABULARY, length).tolist() for length in (1, 9, 2, 70, 5, 13)]
    return [*rows, rows[1], rows[1][:-4]]


def own_answers(model, rows, limit=12, stops=STOPS):
    options = {"max_new_tokens": limit, "do_sample": False, "eos_token_id": stops, "pad_token_id": 0}
    outputs = (
        model.generate(input_ids=torch.tensor([row]), attention_mask=torch.ones(1, len(row)), **options)
        for row in rows
    )
    return [output[0, len(row) :].tolist() for row, output in zip(rows, outputs, strict=True)]


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "gemma3", "qwen3_5"])
def test_greedy_answers_are_those_of_generate(architecture, processes):
    model = make_model(architecture).eval()
    if architecture == "gemma2":
        model.set_attn_implementation("eager")  # SDPA has no soft cap
    batches = prompts(), prompts(shared=0)
    wanted = [own_answers(model, rows) for rows in batches]
    sampler = inference_sampler(model, processes, STOPS)
    assert bool(sampler.fault) == (architecture == "bloom") or architecture == "falcon"  # by the version
    assert [sampler.answer(rows, 12) for rows in batches] == wanted
    assert sampler.answer(batches[0][:1], 12) == wanted[0][:1]


def test_with_an_adapter_and_the_fused_layers(processes):
    model = add_adapter(make_model(), LoraConfig(rank=4, targets=["all-linear", "lm_head"]), []).eval()
    untrained = own_answers(model, prompts())
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    wanted = own_answers(model, prompts())
    sampler = inference_sampler(model, processes, STOPS)
    assert not sampler.fault and "fused MLP" in sampler.policy.paths
    assert sampler.answer(prompts(), 12) == wanted != untrained


def test_with_four_bit_weights(processes, tmp_path):
    model = tiny.policy(tiny.saved_model(tmp_path, "llama"), CPU, torch.float32, "nf4").model
    rows = [[token % 256 for token in row] for row in prompts()]
    wanted, sampler = own_answers(model, rows), inference_sampler(model, processes, STOPS)
    assert not sampler.fault and sampler.answer(rows, 12) == wanted


def test_rotary_scaling_that_switches_at_a_length(processes):
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.0, 3.0, 8.0, 8.0]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64, **factors}
    shape = {"hidden_size": 32, "num_attention_heads": 4, "head_dim": 8, "initializer_range": 0.3}
    model = make_model(rope_parameters=rope, **shape).eval()
    rows = [list(range(3, 3 + length)) for length in (20, 100, 60, 62, 53, 65)]
    wanted, sampler = own_answers(model, rows, stops=[2]), inference_sampler(model, processes, [2])
    assert not sampler.fault and sampler.answer(rows, 12) == wanted


def test_a_prefix_is_read_once_and_finished_rows_are_dropped(processes):
    sampler, sizes = inference_sampler(make_model().eval(), processes, STOPS), []
    embedding = sampler.policy.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel())):
        lengths = list(map(len, sampler.answer(prompts(), 12)))
    assert len(set(lengths)) > 2
    assert sizes[0] == 70 + 1 + 9 + 2 + 70 + 5 + 13
    assert sizes[1:] == [sum(length > done for length in lengths) for done in range(1, max(lengths))]


@pytest.mark.parametrize("fault", [None, "for the test"])
def test_each_prompt_has_its_own_room(processes, fault):
    sampler = replace(inference_sampler(make_model("gpt2").eval(), processes, []), fault=fault)
    assert list(map(len, sampler.answer([[5] * 509, [5, 6]], 20))) == [3, 20]
    with pytest.raises(InputError, match="The prompt has 512 tokens, and the model takes 512"):
        sampler.answer([[5] * 512], 20)


def test_a_sampled_answer_depends_on_its_seed_and_not_on_its_batch(processes, monkeypatch):
    sampler, sampling = inference_sampler(make_model().eval(), processes, STOPS), Sampling(0.9, 50, 0.95)
    rows, seeds = prompts(), [(7, number) for number in range(8)]
    together = sampler.answer(rows, 12, sampling, seeds)
    assert together[1] != together[6]  # the same prompt
    assert sampler.answer(rows[::-1], 12, sampling, seeds[::-1]) == together[::-1]
    assert replace(sampler, fault="for the test").answer(rows, 12, sampling, seeds) == together
    monkeypatch.setattr(sampler_module, "_MAX_ROWS", 1)
    assert sampler.answer(rows, 12, sampling, seeds) == together


@pytest.mark.parametrize("sampling", [Sampling(1.0), Sampling(0.6, top_k=20), Sampling(0.5, 100, 0.7)])
def test_sampled_frequencies_are_the_models_probabilities(processes, sampling):
    model, count = make_model("gemma2").eval(), 6000
    model.set_attn_implementation("eager")
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.01)  # which must be ignored
    logits = model(input_ids=torch.tensor([[5, 6, 7]])).logits[:, -1].detach()
    warpers = TemperatureLogitsWarper(sampling.temperature), TopKLogitsWarper(sampling.top_k or VOCABULARY)
    for warper in *warpers, TopPLogitsWarper(sampling.top_p):
        logits = warper(None, logits)
    expected = count * logits.softmax(-1)[0].numpy()
    sampler = inference_sampler(model, processes, [])
    answers = sampler.answer([[5, 6, 7]] * count, 1, sampling, [(seed,) for seed in range(count)])
    seen, possible = np.bincount(np.ravel(answers), minlength=VOCABULARY), expected > 0
    assert not seen[~possible].any()
    chi_square, freedom = ((seen - expected)[possible] ** 2 / expected[possible]).sum(), possible.sum() - 1
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_finds_a_wrong_cache_and_generate_answers_instead(processes, monkeypatch, dtype):
    model = make_model().to(dtype).eval()
    policy = Policy(model, dtype, CPU).eval()
    policy.packing = "tree"
    assert probed_sampler(policy, processes, STOPS).fault is None
    next_pass = DecodeCache.next_pass
    monkeypatch.setattr(
        DecodeCache, "next_pass", lambda self, order: next_pass(self, list(range(len(order))))
    )
    sampler = probed_sampler(policy, processes, STOPS)
    assert "its logits differed from those of `generate`" in sampler.fault
    assert sampler.answer(prompts()[:1], 12) == own_answers(model, prompts()[:1])


@pytest.mark.parametrize("options", [(-1.0, 0, 1.0), (1.0, -1, 1.0), (1.0, 0, 0.0), (0.0, 5, 1.0)])
def test_settings_that_make_no_sense_are_refused(options):
    with pytest.raises(InputError, match="temperature"):
        Sampling(*options)
