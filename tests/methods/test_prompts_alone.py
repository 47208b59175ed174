"""Distillation on rows that have no answers."""

import pytest

import looptrain
from looptrain.cli import main
from looptrain.methods.distill import Distillation
from tests.tiny import sums, write_jsonl


def test_prompts_alone_serve_on_policy_distillation(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_jsonl(
        tmp_path / "asks.jsonl", [{"id": at, "prompt": row["prompt"]} for at, row in enumerate(sums(20))]
    )
    command = ["init", "asks.jsonl", "--model", str(tiny_model()), "--method", "distill"]
    command += ["--teacher", str(tiny_model("qwen3"))]
    assert main(command) == 2 and "--method.on_policy 1" in capsys.readouterr().err
    assert main([*command, "--method.on_policy", "1"]) == 0
    quick = {"train.max_steps": 1, "train.learning_rate": 1e-3, "method.max_new_tokens": 6}
    quick |= {"log.trackers": [], "eval.samples": 0, "eval.forgetting": False}
    with pytest.raises(looptrain.InputError, match="the rows have no answers"):
        looptrain.train(looptrain.load_config("asks.toml", quick | {"eval.scores": ["exact_match"]}))
    sampled, sample = [], Distillation.sample

    def counting(method, examples, seeds):
        sampled.append((len(examples), "greedy" if seeds is None else "drawn"))
        return sample(method, examples, seeds)

    monkeypatch.setattr(Distillation, "sample", counting)
    looptrain.train(looptrain.load_config("asks.toml", quick))
    assert set(sampled) == {(4, "drawn"), (2, "greedy")}  # a step's rows, and the held-out ones
