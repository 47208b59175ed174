"""The sampler over several turns, against the model's own forward pass on each whole context."""

from concurrent.futures import Future
from dataclasses import replace

import pytest
import torch

from looptrain.config.schema import TrainConfig
from looptrain.kernels.decode_cache import DecodeCache
from looptrain.rollouts import decode, pauses
from looptrain.rollouts.probe import inference_sampler
from looptrain.rollouts.sampler import MAX_ROWS
from looptrain.rollouts.sampling import Sampling
from looptrain.runtime.processes import distributed_job
from tests.inference.dialogues import talks
from tests.tiny import VOCABULARY, make_model

STOPS = list(range(2, VOCABULARY, 6))


@pytest.fixture
def sampler_of():
    with distributed_job(TrainConfig(device="cpu", precision="fp32")) as processes:
        yield lambda model: inference_sampler(model.eval(), processes, STOPS)


def conversed(sampler, dialogues):
    sampler.converse(dialogues, Sampling(1.0), remedy="")
    return [[answer.tokens for answer in each.answers] for each in dialogues]


def tokens_read(sampler, dialogues):
    sizes, embedding = [], sampler.policy.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel())):
        conversed(sampler, dialogues)
    return sum(sizes)


@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize(
    "architecture", ["llama", "gpt2", "gemma2", "gpt_oss", "gemma4_text", "lfm2", "qwen3_5_text", "falcon_h1"]
)
def test_each_turn_has_the_models_log_probabilities(sampler_of, monkeypatch, capsys, architecture, drops):
    model = make_model(architecture)
    if architecture == "gemma2":
        model.set_attn_implementation("eager")  # SDPA has no soft cap
    sampler = sampler_of(model)
    wanted = conversed(sampler, first := talks(3, drops=drops))
    # As on a GPU: ended rows run on for a while, and there are fewer rows than dialogues.
    monkeypatch.setitem(MAX_ROWS, "cpu", 2)
    monkeypatch.setitem(decode._STEPS_BETWEEN_SYNCS, "cpu", 4)
    assert conversed(sampler, second := talks(3, drops=drops)) == wanted
    assert "is off" not in capsys.readouterr().err and max(map(len, wanted)) == 3
    for talk in first + second:
        for (prompt, *_), (tokens, log_probs) in zip(talk.requests, talk.answers, strict=True):
            logits = model(input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
            assert log_probs == pytest.approx(
                logits.log_softmax(-1)[range(len(tokens)), tokens].tolist(), abs=1e-4
            )


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5_text"])
def test_no_token_is_read_twice(sampler_of, architecture):
    sampler = sampler_of(make_model(architecture))
    conversed(sampler, talks(1))  # the probe
    [talk] = talks(1, turns=4)
    read = tokens_read(sampler, [talk])
    assert len(talk.answers) == 4 and read == len(talk.requests[-1].prompt) + len(talk.answers[-1].tokens) - 1


def test_the_answers_are_the_same_without_a_kept_cache_and_by_generate(sampler_of):
    sampler = sampler_of(make_model())
    wanted = conversed(sampler, talks())
    assert conversed(replace(sampler, fault="for the test"), talks()) == wanted
    read, sampler.budget.limit = tokens_read(sampler, talks()), 0
    assert conversed(sampler, talks()) == wanted and tokens_read(sampler, talks()) > 2 * read


def test_a_turn_that_rewrites_the_shared_prefix_goes_on_in_another_batch(sampler_of):
    def rewriting():
        dialogues = talks(4)
        own = dialogues[1].next_request
        dialogues[1].next_request = lambda: (
            (asked := own())
            and (asked._replace(prompt=[9, *asked.prompt[1:]]) if dialogues[1].answers else asked)
        )
        return dialogues

    sampler = sampler_of(make_model())
    assert conversed(sampler, rewriting()) == conversed(replace(sampler, fault="for the test"), rewriting())


def test_the_others_finish_while_one_waits(sampler_of, monkeypatch):
    monkeypatch.setattr(pauses, "_SLOW_SECONDS", 0.01)
    sampler, dialogues = sampler_of(make_model()), talks()
    wanted, slow, add = conversed(sampler, talks()), Future(), type(dialogues[0]).add
    dialogues[0].waits_for[1] = slow

    def add_and_release(talk, answer):
        work = add(talk, answer)
        if not slow.done() and not any(each.next_request() for each in dialogues[1:]):
            assert len(dialogues[0].answers) == 1
            slow.set_result(None)
        return work

    monkeypatch.setattr(type(dialogues[0]), "add", add_and_release)
    assert conversed(sampler, dialogues) == wanted


def test_after_memory_runs_out_each_goes_on_from_its_turn(sampler_of, monkeypatch):
    sampler, own = sampler_of(make_model()), decode.Decoder._continue
    wanted = conversed(sampler, talks())

    def continue_if_small(decoder, *arguments):
        torch.empty(2**56 * (decoder.cache.shape.rows > 3), dtype=torch.uint8)
        return own(decoder, *arguments)

    monkeypatch.setattr(decode.Decoder, "_continue", continue_if_small)
    assert conversed(sampler, talks()) == wanted


def test_the_probe_finds_a_cache_that_is_not_brought_back(sampler_of, monkeypatch, capsys):
    wanted = conversed(sampler_of(make_model()), talks())
    monkeypatch.setattr(
        DecodeCache, "restore", lambda cache, row, *_: [each[row].zero_() for each in cache._by_row]
    )
    assert conversed(sampler_of(make_model()), talks()) == wanted
    assert "keeping the cache between turns is off" in capsys.readouterr().err
