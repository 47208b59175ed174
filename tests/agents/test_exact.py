"""An agent's update against a naive loop over its episodes, in every layout and across a kill."""

import copy
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import get_json_schema

import looptrain
from looptrain.rollouts import pauses
from tests.agents import kit
from tests.agents.cases import TEMPLATES, agent_run, journal
from tests.methods import naive
from tests.reference import example, log_probs
from tests.runs import curve, history, launch_jobs, same_weights

TOOLS = [get_json_schema(kit.double), get_json_schema(kit.Counter().add)]
OPENING = "<|im_start|>assistant\n"


def turns_of(tokenizer, prompt, messages, ids):
    """Each answer as an example, after the context that the saved template gives."""
    opening = "".join(map(chr, tokenizer.encode(OPENING)))
    pieces = re.split(re.escape(opening), "".join(map(chr, ids)))
    answers = [list(map(ord, "".join(piece.partition(chr(2))[:2]))) for piece in pieces]
    places = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    ended, turns = [[]], []
    for at, answer in zip(places, answers, strict=True):
        options = {"tools": TOOLS, "tokenize": False, "add_generation_prompt": True}
        text = tokenizer.apply_chat_template(prompt + messages[:at], **options)
        # What was sampled stays as it is, as far as the template writes the same text again.
        kept = max((each for each in ended if text.startswith(tokenizer.decode(each))), key=len)
        context = kept + tokenizer.encode(text[len(tokenizer.decode(kept)) :])
        turns.append(example(context + answer, len(context)))
        ended = [
            [],
            *((context + answer)[: at + 1] for at, token in enumerate(context + answer) if token == 2),
        ]
    return turns


def naive_losses(config, model, forks):
    method, start = config.method, copy.deepcopy(model)
    tokenizer = AutoTokenizer.from_pretrained(f"{config.train.output_dir}/final")
    for step in 1, 2:
        episodes, losses = journal(config, step), []
        groups = torch.tensor([reward for *_, reward in episodes]).view(-1, method.group_size)
        advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
        for (*episode, _), advantage in zip(episodes, advantages.flatten(), strict=True):
            turns = turns_of(tokenizer, *episode)
            if method.mask_truncated and is_cut(episode, method):
                continue
            for before, turn in zip([None, *turns], turns, strict=False):
                own, first = log_probs(model, turn), log_probs(start, turn).detach()
                divergence = (first - own).exp() - (first - own) - 1
                losses.append((own - own.detach()).exp() * (method.beta * divergence - advantage))
                if before:
                    forks.append(turn.input_ids[: len(before)].tolist() != before.input_ids.tolist())
        yield torch.cat(losses).mean()


def is_cut(episode, method):
    """The environment ends an episode at its second answer without a call."""
    answers = [message for message in episode[1] if message["role"] == "assistant"]
    return sum("tool_calls" not in message for message in answers) < 2


def assert_follows_the_naive_loop(config):
    model, forks = AutoModelForCausalLM.from_pretrained(config.model.name), []
    naive.assert_same_training(config.train.output_dir, model, naive_losses(config, model, forks))
    assert any(forks) and not all(forks)
    assert max(curve(config.train.output_dir, "train/sampler_gap")) < 1e-4


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        pytest.param("appends", {}, marks=[pytest.mark.oldest, pytest.mark.probed]),
        ("drops reasoning", {"method.beta": 0.5, "train.gradient_accumulation_steps": 3}),
        (
            "appends",
            {
                "method.mask_truncated": True,
                "method.max_turns": 5,
                "method.max_new_tokens": 900,
                "train.packing": "padded",
            },
        ),
    ],
)
def test_one_rank(caller, tmp_path, capsys, kind, changes):
    config = agent_run(caller(kind), tmp_path / "run", changes)
    looptrain.train(config)
    assert_follows_the_naive_loop(config)
    assert "is off" not in capsys.readouterr().err
    episodes = [messages for _, messages, *_ in journal(config, 1)]
    for name, role in ("turns", "assistant"), ("tool_calls", "tool"):
        count = sum(message["role"] == role for messages in episodes for message in messages)
        logged = curve(tmp_path / "run", f"train/{name}")[0] * len(episodes)
        assert count <= round(logged) and (role == "tool" or count == round(logged))
    assert curve(tmp_path / "run", "train/tool_failures")[0] > 0


def test_two_ranks_play_the_episodes_of_one(caller, tmp_path):
    layouts = [{}, {"train.sharding": "fsdp", "train.gradient_accumulation_steps": 2}]
    configs = [
        agent_run(caller(kind), tmp_path / kind, own) for kind, own in zip(TEMPLATES, layouts, strict=True)
    ]
    outcome = launch_jobs(2, configs, tmp_path)
    assert outcome.returncode == 0, outcome.stderr[-6000:]
    assert len(list(tmp_path.glob("appends.journal-0-*"))) == 2  # each rank has called the reward
    for kind, config in zip(TEMPLATES, configs, strict=True):
        assert_follows_the_naive_loop(config)
        looptrain.train(alone := agent_run(caller(kind), tmp_path / f"alone {kind}"))
        assert [journal(config, step) for step in (1, 2)] == [journal(alone, step) for step in (1, 2)]
        assert curve(config.train.output_dir, "eval/reward") == curve(alone.train.output_dir, "eval/reward")


def test_a_killed_run_ends_as_an_unbroken_one_whenever_its_tools_finish(
    caller, tmp_path, monkeypatch, capsys
):
    longer = {"train.max_steps": 3, "checkpoint.every": 1, "method.redraws": 1}
    config = agent_run(caller(), folder := tmp_path / "run", longer)
    monkeypatch.setenv("TOOL_DELAY", "0.03")
    assert "SIGKILL" in launch_jobs(1, [(config, "signalled", 3, 0, "SIGKILL")], tmp_path).stderr
    resumed = looptrain.train(config).output_dir.rename(tmp_path / "resumed")
    assert "Resuming from" in capsys.readouterr().err
    monkeypatch.setenv("TOOL_DELAY", "0")
    looptrain.train(config)
    assert history(resumed) == history(folder) and same_weights(resumed, folder)

    # Slow tools are left behind, and so change the batches.
    monkeypatch.setenv("TOOL_DELAY", "0.05")
    monkeypatch.setattr(pauses, "_SLOW_SECONDS", 0)
    assert same_weights(looptrain.train(agent_run(caller(), tmp_path / "slow", longer)).output_dir, folder)
