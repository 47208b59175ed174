"""Decoding by CUDA graphs: the same answers as the eager pass, with few launches and waits."""

import json
from dataclasses import replace

import pytest
import torch

import looptrain
from looptrain.config.schema import LoraConfig, TrainConfig
from looptrain.data.example import without_targets
from looptrain.doctor import tiny
from looptrain.kernels.decode_cache import DecodeCache
from looptrain.kernels.graphs import Graphs
from looptrain.model.log_probs import class_probabilities, inference_layout
from looptrain.model.lora import add_adapter
from looptrain.model.policy import Policy
from looptrain.rollouts.json_schema import Guide
from looptrain.rollouts.probe import inference_sampler, probed_sampler
from looptrain.rollouts.sampler import GRAPHS, MAX_ROWS, CacheBudget
from looptrain.rollouts.sampling import GREEDY, Sampling, gumbel_noise
from looptrain.runtime.processes import distributed_job
from looptrain.storage.files import read_json
from tests.gpu.card import T4, grid
from tests.reference import log_probs, wake_adapter
from tests.runs import curve
from tests.tiny import VOCABULARY, make_model, make_tokenizer

STOPS = list(range(3, 250, 19))
PROMPTS = [[7] * 9 + [10 + row] * (1 + row % 5) for row in range(7)]
SEEDS = [(0, row) for row in range(len(PROMPTS))]


@pytest.fixture
def processes(card):
    with distributed_job(TrainConfig(device="cuda", tf32=False)) as joined:
        yield joined


def adapted(architecture, dtype, **changes):
    if architecture == "llama":  # its layers are all alike
        changes.setdefault("num_hidden_layers", 1)
    model = make_model(architecture, **changes).to("cuda", dtype)
    return wake_adapter(add_adapter(model, LoraConfig(rank=4, targets="all-linear"), [])).eval()


def without_graphs(sampler):
    return replace(sampler, use_graphs=False, budget=CacheBudget(2**30, 0))


def assert_close(found, right, tolerance):
    """Two answers may part at a near tie, so their log-probabilities are compared up to there."""
    for ours, theirs in zip(found, right, strict=True):
        pairs = enumerate(zip(ours.tokens, theirs.tokens, strict=False))
        same = next((at for at, (one, other) in pairs if one != other), len(ours.tokens))
        assert ours.log_probs[:same] == pytest.approx(theirs.log_probs[:same], abs=tolerance)
    assert (
        sum(ours.tokens == theirs.tokens for ours, theirs in zip(found, right, strict=True)) > len(found) / 2
    )


@pytest.mark.parametrize(
    "architecture",
    grid(
        ["llama", "gemma2", "gemma4_text", "gpt_oss", "qwen3_next", "falcon_h1", "nf4"],
        h100=["gemma2", "gemma4_text", "falcon_h1"],
        t4=["qwen3_next", "gpt_oss", "nf4"],
    ),
)
def test_graphs_with_refilled_rows_give_the_eager_answers(
    card, processes, tmp_path, monkeypatch, architecture
):
    if architecture == "nf4":
        model = tiny.policy(tiny.saved_model(tmp_path, "llama"), processes.device, card.dtype, "nf4").model
    else:
        eager = {"attn_implementation": "eager"} if architecture in ("gemma2", "gpt_oss") else {}
        model = adapted(architecture, card.dtype, **eager)
    sampler = inference_sampler(model, processes, STOPS)
    assert (sampler.fault, sampler.graph_fault, sampler.use_graphs) == (None, None, True)
    right = without_graphs(sampler).sample(PROMPTS, 8, Sampling(0.8), SEEDS)
    monkeypatch.setitem(MAX_ROWS, "cuda", 4)
    assert_close(sampler.sample(PROMPTS, 8, Sampling(0.8), SEEDS), right, 0.1)
    assert sampler.use_graphs


@pytest.mark.parametrize("trained", ["an adapter", "every weight"])
def test_a_graph_lasts_while_the_weights_and_the_prompts_change(card, counts, processes, trained):
    model = (
        adapted("llama", card.dtype) if trained == "an adapter" else make_model(num_hidden_layers=1).cuda()
    )
    policy = Policy(model, card.dtype, processes.device).eval()
    policy.packing = "tree"
    policy.use_paths(policy.possible_paths())
    sampler = probed_sampler(policy, processes, [])
    before, captures = sampler.sample(PROMPTS, 6, Sampling(1.0), SEEDS), counts.captures
    for weight in policy.parameters():
        if weight.requires_grad:
            weight.detach().mul_(3)
    longer = [[8] * 5 + prompt for prompt in PROMPTS]
    after, others = (sampler.sample(each, 6, Sampling(1.0), SEEDS) for each in (PROMPTS, longer))
    assert counts.captures == captures and after != before
    for found, prompts in (after, PROMPTS), (others, longer):
        assert_close(found, without_graphs(sampler).sample(prompts, 6, Sampling(1.0), SEEDS), 0.1)


@pytest.mark.parametrize(
    ("sampling", "layers"),
    [pytest.param(GREEDY, 1, marks=T4, id="greedy"), pytest.param(Sampling(0.7, 40, 0.9), 2, id="sampled")],
)
def test_a_token_takes_under_two_launches_and_hardly_a_wait(card, counts, processes, sampling, layers):
    sampler = inference_sampler(adapted("llama", card.dtype, num_hidden_layers=layers), processes, [])

    def cost(tokens):
        launches, waits = counts.launches, counts.waits.total()
        sampler.answer(PROMPTS, tokens, sampling, SEEDS)
        return counts.launches - launches, counts.waits.total() - waits

    cost(3)
    (launches, waits), (more_launches, more_waits) = cost(1), cost(33)
    assert (more_launches - launches) / 32 < 2 and (more_waits - waits) / 32 < 0.07


@pytest.mark.oldest
def test_a_model_that_waits_for_the_device_decodes_eagerly(card, processes, capsys):
    model = adapted("llama", card.dtype)
    right = inference_sampler(model, processes, STOPS).sample(PROMPTS, 6)
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: output * bool(output.any()))
    sampler = inference_sampler(model, processes, STOPS)
    assert not sampler.fault and not sampler.use_graphs and "the capture raised" in sampler.graph_fault
    assert f"{GRAPHS} is off" in capsys.readouterr().err
    assert_close(sampler.sample(PROMPTS, 6), right, 0.1)
    assert torch.rand(2, device="cuda").isfinite().all()  # a spoilt capture would have broken the generator


def test_a_capture_that_fails_after_the_probe_loses_no_token(card, processes, capsys):
    model = adapted("qwen3_5_text", card.dtype)
    sampler = inference_sampler(model, processes, STOPS)
    right = without_graphs(sampler).sample(PROMPTS, 6, Sampling(1.0), SEEDS)
    # The wait comes after every layer has touched its state.
    model.get_decoder().norm.register_forward_hook(lambda _, __, output: output * bool(output.any()))
    assert_close(sampler.sample(PROMPTS, 6, Sampling(1.0), SEEDS), right, 0.1)
    assert not sampler.use_graphs and capsys.readouterr().err.count(f"{GRAPHS} is off") == 1


def test_the_probe_finds_a_replay_that_differs(card, processes, monkeypatch):
    """Python does not run in a replay, so a position that comes from the host is frozen."""
    begin_step = DecodeCache.begin_step

    def with_frozen_positions(self, positions, highest):
        begin_step(self, positions if highest else torch.full_like(positions, self.shared), highest)

    monkeypatch.setattr(DecodeCache, "begin_step", with_frozen_positions)
    sampler = inference_sampler(adapted("llama", card.dtype), processes, STOPS)
    assert not sampler.fault and not sampler.use_graphs
    assert "differed from those of the eager pass" in sampler.graph_fault


def test_the_noise_is_the_cpus(card):
    keys, positions = torch.tensor([-(2**63), -1, 0, 2**63 - 1]), torch.tensor([0, 5, 10**6, 3])
    on_card = gumbel_noise(keys.cuda(), positions.cuda(), 700)
    torch.testing.assert_close(on_card.cpu(), gumbel_noise(keys, positions, 700), atol=1e-4, rtol=1e-4)


def test_grpo_captures_each_graph_once_and_records_its_cache(card, method_run, tmp_path, monkeypatch):
    settings = {"train.device": "cuda", "train.precision": "auto", "train.max_steps": 2, "data.eval_size": 0}
    capture, keys = Graphs._capture, []
    monkeypatch.setattr(Graphs, "_capture", lambda *given: keys.append(given[1]) or capture(*given))
    summary = looptrain.train(method_run("grpo with kl", tmp_path / "run", settings, adapter=True)).summary
    assert summary["fallbacks"] == {} and "CUDA graphs" in summary["choices"]["sampler"]["reason"]
    sampled = [key for key in keys if isinstance(key[2], Sampling)]  # the others are the probe's
    assert 0 < len(sampled) == len(set(sampled))
    assert max(curve(tmp_path / "run", "train/sampler_gap")) < 0.05
    total = torch.cuda.mem_get_info()[1]
    assert 0.4 * total < read_json(tmp_path / "run/memory.json")["cache_bytes"] < 0.5 * total


def test_a_schema_is_obeyed_inside_the_graphs(processes):
    schema = {
        "type": "object",
        "properties": {"n": {"enum": [10, 22, 345]}},
        "required": ["n"],
        "additionalProperties": False,
    }
    tokenizer, sampler = make_tokenizer(), inference_sampler(adapted("llama", torch.float32), processes, [2])
    guide = Guide.of(schema, tokenizer, VOCABULARY, [2])
    found, eager = (
        each.sample(PROMPTS, 120, Sampling(1.0), SEEDS, guide=guide)
        for each in (sampler, without_graphs(sampler))
    )
    assert sampler.use_graphs and len({len(each.tokens) for each in found}) > 1
    assert {json.loads(tokenizer.decode(each.tokens[:-1]))["n"] for each in found} <= {10, 22, 345}
    assert_close(found, eager, 1e-3)
    free = sampler.sample(PROMPTS, 6)  # the mask of the last call must not stay
    assert_close(free, without_graphs(sampler).sample(PROMPTS, 6), 1e-3)


def test_class_probabilities_equal_the_plain_models(processes):
    model, labels = adapted("llama", torch.float32), [[5, 2], [5, 6, 2], [9, 2]]
    prompts = [without_targets(each, ()) for each in PROMPTS[:3]]
    expected = [
        [log_probs(model, prompt.with_answer(each)).sum().item() for each in labels] for prompt in prompts
    ]
    policy = inference_sampler(
        model, processes, [2], eval_example=prompts[0].with_answer(labels[1]), max_length=64
    ).policy
    found, _ = class_probabilities(policy, prompts, labels, inference_layout(policy, processes), processes)
    assert policy.packing == "tree" and found == pytest.approx(
        torch.tensor(expected).softmax(1).numpy(), abs=1e-4
    )
