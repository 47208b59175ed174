"""Several turns on a card: each against the stock model, and what a token and a turn cost the host."""

import pytest
import torch

import looptrain
from looptrain.config.schema import TrainConfig
from looptrain.rollouts.probe import inference_sampler
from looptrain.rollouts.sampling import Sampling
from looptrain.runtime.processes import distributed_job
from tests.agents.cases import agent_run, save_caller
from tests.gpu.card import grid
from tests.inference.dialogues import Talk, talks
from tests.runs import curve
from tests.tiny import VOCABULARY, make_model


@pytest.fixture
def sampler_of(card):
    with distributed_job(TrainConfig(device="cuda", tf32=False)) as processes:
        yield lambda model, stops: inference_sampler(model.to("cuda", card.dtype).eval(), processes, stops)


@pytest.mark.parametrize(
    "architecture",
    grid(["llama", "gpt_oss", "qwen3_5_text"], h100=["gpt_oss"], t4=["qwen3_5_text"]),
)
def test_each_turn_has_the_stock_models_log_probabilities(card, sampler_of, capsys, architecture):
    sampler = sampler_of(make_model(architecture), list(range(2, VOCABULARY, 3)))
    sampler.converse(dialogues := talks(3, turns=2), Sampling(1.0), remedy="")
    assert sampler.use_graphs and "is off" not in capsys.readouterr().err
    with card.on_the_host():
        reference, gaps = make_model(architecture).eval(), []
        for talk in dialogues:
            (prompt, *_), (tokens, log_probs) = talk.requests[1], talk.answers[1]
            logits = reference(input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
            gaps.append(logits.log_softmax(-1)[range(len(tokens)), tokens] - torch.tensor(log_probs))
        assert torch.cat(gaps).abs().mean() < 0.05


def test_a_token_of_an_episode_takes_under_two_launches_and_hardly_a_wait(card, counts, sampler_of):
    sampler = sampler_of(make_model(num_hidden_layers=1), [])

    def cost(tokens):
        talk = Talk(list(range(20, 44)), 1, turns=1)
        talk.requests[0] = talk.requests[0]._replace(max_tokens=tokens)
        launches, waits = counts.launches, counts.waits.total()
        sampler.converse([talk], Sampling(1.0), remedy="")
        return counts.launches - launches, counts.waits.total() - waits

    cost(3)
    (launches, waits), (more_launches, more_waits) = cost(1), cost(33)
    assert (more_launches - launches) / 32 < 2 and (more_waits - waits) / 32 < 0.07


def test_an_agent_trains(card, tmp_path):
    changes = {"train.device": "cuda", "train.precision": "auto", "train.max_steps": 1, "data.eval_size": 0}
    changes |= {"lora.rank": 4, "train.global_batch_size": 1, "method.max_turns": 2, "train.compile": False}
    result = looptrain.train(agent_run(save_caller(tmp_path / "model"), tmp_path / "run", changes))
    assert result.summary["fallbacks"] == {} and curve(result.output_dir, "train/turns")[0] > 1
    assert (
        curve(result.output_dir, "train/sampler_gap")[0]
        < 0.05
        < 100 * curve(result.output_dir, "train/grad_norm")[0]
    )
