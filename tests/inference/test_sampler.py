"""The sampler against Transformers' own `generate`, one prompt at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from looptrain.config.schema import LoraConfig, TrainConfig
from looptrain.doctor import tiny
from looptrain.errors import InputError, NotFiniteError
from looptrain.kernels.decode_cache import CacheShape, DecodeCache
from looptrain.model.lora import add_adapter
from looptrain.model.policy import Policy
from looptrain.rollouts import decode
from looptrain.rollouts.probe import inference_sampler, probed_sampler
from looptrain.rollouts.sampler import MAX_ROWS, _estimated_row_size
from looptrain.rollouts.sampling import Request, Sampling, gumbel_noise, noise_key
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
def test_greedy_answers_are_those_of_generate(architecture, processes, monkeypatch):
    model = make_model(architecture).eval()
    if architecture == "gemma2":
        model.set_attn_implementation("eager")  # SDPA has no soft cap
    batches = prompts(), prompts(shared=0)[:4]
    wanted = [own_answers(model, rows, 8) for rows in batches]
    sampler = inference_sampler(model, processes, STOPS)
    assert bool(sampler.fault) == (architecture == "bloom") or architecture == "falcon"  # by the version
    assert sampler.answer(batches[0], 8) == wanted[0]
    assert sampler.answer(batches[0][:1], 8) == wanted[0][:1]
    # As on a GPU: ended rows run on for a while, and then go to the prompts that wait.
    monkeypatch.setitem(MAX_ROWS, "cpu", 3)
    monkeypatch.setitem(decode._STEPS_BETWEEN_SYNCS, "cpu", 4)
    assert [sampler.answer(rows, 8) for rows in batches] == wanted


@pytest.mark.oldest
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


def test_a_prefix_is_prefilled_once_and_finished_rows_are_dropped(processes):
    sampler, sizes = inference_sampler(make_model().eval(), processes, STOPS), []
    embedding = sampler.policy.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel())):
        lengths = list(map(len, sampler.answer(prompts(), 12)))
    assert len(set(lengths)) > 2
    assert sizes[0] == 70 + 1 + 9 + 2 + 70 + 5 + 13
    del lengths[6]  # a repeated prompt, whose greedy answer shares a row throughout
    assert sizes[1:] == [sum(length > done for length in lengths) for done in range(1, max(lengths))]


def test_sampled_answers_share_a_row_until_they_differ(processes):
    sampler, sizes = inference_sampler(make_model().eval(), processes, STOPS), []
    asked = [[5, 6, 7]] * 12, 8, Sampling(0.15), [(seed,) for seed in range(12)]
    embedding = sampler.policy.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel())):
        answers = sampler.answer(*asked)
    assert answers == replace(sampler, fault="for the test").answer(*asked)
    starts = [{tuple(each[:done]) for each in answers if len(each) > done} for done in range(1, len(sizes))]
    assert sizes == [3, *map(len, starts)] and 1 < max(sizes) < 12


@pytest.mark.parametrize("fault", [None, "for the test"])
def test_each_prompt_has_its_own_token_budget(processes, fault):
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
    for at_once in 1, 3:
        monkeypatch.setitem(MAX_ROWS, "cpu", at_once)
        assert sampler.answer(rows, 12, sampling, seeds) == together


@pytest.mark.parametrize("sampling", [Sampling(1.0), Sampling(0.6, top_k=20), Sampling(0.5, 100, 0.7)])
def test_sampled_frequencies_are_the_models_probabilities(processes, monkeypatch, sampling):
    model, count = make_model("gemma2").eval(), 6000
    monkeypatch.setitem(MAX_ROWS, "cpu", 2000)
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
    monkeypatch.setattr(DecodeCache, "move", lambda *_: None)
    sampler = probed_sampler(policy, processes, STOPS)
    assert "its logits differed from those of `generate`" in sampler.fault
    assert sampler.answer(prompts()[:1], 12) == own_answers(model, prompts()[:1])


@pytest.mark.parametrize("options", [(-1.0, 0, 1.0), (1.0, -1, 1.0), (1.0, 0, 0.0), (0.0, 5, 1.0)])
def test_settings_that_make_no_sense_are_refused(options):
    with pytest.raises(InputError, match="temperature"):
        Sampling(*options)


def test_ended_rows_are_refilled_and_the_prefix_is_still_read_once(processes, monkeypatch):
    monkeypatch.setitem(MAX_ROWS, "cpu", 4)
    sampler, sizes = inference_sampler(make_model().eval(), processes, STOPS), []
    rows = [[5] * 70 + [10 + number] * 6 for number in range(16)]
    embedding = sampler.policy.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel())):
        lengths = list(map(len, sampler.answer(rows, 12)))
    assert sum(sizes) == 70 + 16 * 6 + sum(lengths) - 16
    last_read = max(index for index, size in enumerate(sizes) if size > 4)
    assert {size for size in sizes[:last_read] if size <= 4} == {4}


def test_long_prompts_are_prefilled_in_several_passes(processes, monkeypatch):
    model = make_model("qwen3_5_text").eval()
    wanted, sampler = own_answers(model, prompts()), inference_sampler(model, processes, STOPS)
    monkeypatch.setattr(decode, "MAX_PREFILL_TOKENS", 10)
    assert sampler.answer(prompts(), 12) == wanted


@pytest.mark.parametrize("fault", [None, "for the test"])
def test_log_probabilities_are_the_models_at_the_temperature(processes, fault):
    model, rows = make_model().eval(), prompts()
    sampler = replace(inference_sampler(model, processes, STOPS), fault=fault)
    answers = sampler.sample(rows, 12, Sampling(0.7), [(number,) for number in range(len(rows))])
    for prompt, (tokens, log_probs) in zip(rows, answers, strict=True):
        logits = model(input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        right = (logits / 0.7).log_softmax(-1)[range(len(tokens)), tokens]
        assert log_probs == pytest.approx(right.tolist(), abs=1e-4)


def test_the_noise_is_gumbels_and_independent_across_rows_positions_and_tokens():
    keys = torch.tensor([noise_key((0, row)) for row in range(200)]).repeat_interleave(50)
    noise = gumbel_noise(keys, torch.arange(50).repeat(200), 100).view(200, 50, 100)
    uniform = (-(-noise.double()).exp()).exp()
    assert (uniform.flatten().sort().values - torch.linspace(0, 1, noise.numel())).abs().max() < 0.002
    for dim in range(3):
        assert ((uniform - 0.5) * (uniform.roll(1, dim) - 0.5)).mean().abs() * 12 < 0.004


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0), Sampling(1.0, 5, 0.9)])
@pytest.mark.parametrize("fault", [None, "for the test"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_no_answer_comes_from_logits_that_are_not_finite(processes, sampling, fault, value):
    sampler, shown = replace(inference_sampler(make_model().eval(), processes, []), fault=fault), []
    sampler.policy.model.lm_head.weight.data[7] = value
    with pytest.raises(NotFiniteError, match="NaN or infinite"):
        sampler.answer([[5, 6]], 4, sampling, [(0,)], on_token=shown.append)
    assert not shown


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        ("qwen3", torch.float16),
        *((each, torch.bfloat16) for each in ("gemma3_text", "qwen3_5_text", "gemma4_text")),
    ],
)
def test_the_caches_size_is_known_beforehand_and_has_16_bits(processes, architecture, dtype):
    sampler = inference_sampler(make_model(architecture, head_dim=32).to(dtype).eval(), processes, [])
    decoder = decode.Decoder(sampler.policy, shape := CacheShape(3, 40, 7), use_graphs=False)
    sampler.policy.call_model(lambda _: decoder.run([Request([5, 6], 2)], 1, [], Sampling()))
    assert sampler.row_size.bytes_for(shape) == sum(each.nbytes for each in decoder.cache._tensors)
    if architecture == "qwen3":  # two layers, keys and values, two heads of 32, two bytes
        assert sampler.row_size == _estimated_row_size(sampler.policy) == ([(2 * 2 * 32 * 2, 0)] * 2, 0, 0)


def test_batches_are_even_and_one_long_prompt_does_not_narrow_the_others(processes):
    sampler, shapes = inference_sampler(make_model().eval(), processes, []), []
    sampler.budget.limit = sampler.row_size.bytes_for(CacheShape(60, 4, 0))
    decoder = sampler.budget.decoder
    sampler.budget.decoder = lambda policy, shape, *rest: (
        shapes.append(shape) or decoder(policy, shape, *rest)
    )
    sampler.answer([[5 + row, 6, 7] for row in range(64)] + [[4] * 100], 2)
    assert shapes == [CacheShape(1, 101, 0), CacheShape(32, 4, 0)]


def test_a_cache_that_ran_out_of_memory_is_not_tried_again(processes, monkeypatch):
    sampler, run, tried = inference_sampler(make_model().eval(), processes, STOPS), decode.Decoder.run, []
    asked = [[5 + row, 6, 7] for row in range(8)]
    wanted = sampler.answer(asked, 12)
    sampler.budget.limit = sampler.row_size.bytes_for(CacheShape(9, 14, 0))

    def run_if_small(self, requests, rows, *rest):
        tried.append(rows)
        torch.empty(2**56 * (rows > 4), dtype=torch.uint8)
        return run(self, requests, rows, *rest)

    monkeypatch.setattr(decode.Decoder, "run", run_if_small)
    assert sampler.answer(asked, 12) == sampler.answer(asked, 12) == wanted
    assert tried == [8, 4, 4, 4]
