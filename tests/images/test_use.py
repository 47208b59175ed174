"""All that a run does, on images: caching, resuming, other methods, answering, reporting and merging."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
from transformers import AutoModelForImageTextToText

import looptrain
from looptrain import InputError, cli
from looptrain.model.vision import inputs
from looptrain.model.vision.tower import Tower
from looptrain.runs.history import read_lines
from tests import faults
from tests.images.families import (
    CHATS,
    answer_log_probs,
    chat,
    naive_loss,
    own_inputs,
    picture,
    saved_processor,
)
from tests.runs import LORA, curve, final_weights, history, same_weights
from tests.tiny import sums, write_jsonl

FAST = LORA | {"train.learning_rate": 3e-2, "train.epochs": 2}


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPTRAIN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def encoded(monkeypatch):
    """A list that grows by one for each image that is encoded."""
    calls, encode = [], Tower.encode
    monkeypatch.setattr(Tower, "encode", lambda *given: calls.append(1) or encode(*given))
    return calls


def stock(config, final=None):
    model = AutoModelForImageTextToText.from_pretrained(config.model.name)
    return (peft.PeftModel.from_pretrained(model, final) if final else model).eval()


def own_answer(model, processor, messages, folder):
    given = own_inputs(processor, messages, folder, add_generation_prompt=True)
    tokens = model.generate(**given, max_new_tokens=6, do_sample=False)[0, given["input_ids"].shape[1] :]
    return processor.tokenizer.decode(tokens).removesuffix("<|im_end|>")


def test_each_image_is_encoded_once_and_the_cache_never_changes_the_result(image_run, tmp_path, encoded):
    first = looptrain.train(image_run("llava", FAST))
    files = sorted(tmp_path.glob("cache/features/*/*"))
    assert len(encoded) == len(files) == 3

    size = files[0].stat().st_size
    files[0].write_bytes(files[0].read_bytes()[:-900] + bytes(900))
    damaged = looptrain.train(image_run("llava", FAST, name="damaged"))
    assert len(encoded) == 4 and same_weights(first.output_dir, damaged.output_dir)

    bounded = looptrain.train(image_run("llava", FAST, {"images.cache_gb": 1.9 * size / 1e9}, name="bounded"))
    assert len(list(tmp_path.glob("cache/features/*/*"))) == 1
    assert same_weights(first.output_dir, bounded.output_dir)


def test_a_stopped_run_resumes_bit_for_bit_unless_an_image_has_changed(image_run, tmp_path):
    whole = looptrain.train(image_run("idefics3", FAST, {"images.train_tower": True}, name="whole"))
    config = image_run("idefics3", FAST, {"images.train_tower": True})
    with faults.signalled(2):
        assert looptrain.train(config).status == "stopped"
    content = (tmp_path / "a.png").read_bytes()
    picture(9, (40, 24)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="tokens or images under data.path have changed"):
        looptrain.train(config)
    (tmp_path / "a.png").write_bytes(content)
    result = looptrain.train(config)
    assert same_weights(whole.output_dir, result.output_dir)
    assert history(whole.output_dir) == history(result.output_dir)
    assert any(
        w.any() for name, w in final_weights(result.output_dir).items() if "vision" in name and "_B" in name
    )


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("idefics3", {"images.max_tokens": 4}),
        ("qwen3_vl", {"images.train_tower": True}),
        ("gemma3", {"train.packing": "padded"}),
    ],
)
def test_answers_equal_those_of_plain_transformers(image_run, tmp_path, capsys, family, changes):
    held_out = write_jsonl(tmp_path / "held.jsonl", [{"messages": each} for each in CHATS])
    shown = {"data.eval_path": str(held_out), "eval.samples": 6, "eval.max_new_tokens": 6}
    config = image_run(family, LORA, changes, shown, {"export.formats": ["merged"]})
    result = looptrain.train(config)
    assert not result.summary["fallbacks"] and "prompts have images" in capsys.readouterr().err
    model, processor = stock(config, result.final), saved_processor(result.final, config.model.name)
    expected = [own_answer(model, processor, each[:-1], tmp_path) for each in CHATS]
    assert expected[0] != expected[1]

    samples = read_lines(result.output_dir / "samples.jsonl")[-1]["samples"]
    assert [each["answer"] for each in samples] == expected
    assert result.report.read_text().count("data:image/jpeg") == 7
    merged = AutoModelForImageTextToText.from_pretrained(result.output_dir / "merged", dtype=torch.float32)
    of_merged = saved_processor(result.output_dir / "merged", config.model.name)
    loss = curve(result.output_dir, "eval/loss")[-1]
    assert naive_loss(merged, of_merged, CHATS, tmp_path).item() == pytest.approx(loss, rel=1e-3)

    run, limit, out = str(result.output_dir), ["--max-new-tokens", "6"], tmp_path / "out.jsonl"
    assert cli.main(["predict", run, "--data", str(held_out), "--out", str(out), *limit]) == 0
    assert [json.loads(line)["prediction"] for line in out.read_text().splitlines()] == expected
    if family == "idefics3":
        capsys.readouterr()
        assert (
            cli.main(["chat", run, "--image", str(tmp_path / "b.png"), "--prompt", "What is it?", *limit])
            == 0
        )
        assert capsys.readouterr().out == looptrain.terminal.printable(expected[1]) + "\n"
        parts = [{"type": "image", "image": picture(1, (40, 24))}, {"type": "text", "text": "What is it?"}]
        assert looptrain.load(run).predict([{"role": "user", "content": parts}], 6) == expected[1]
    if family == "qwen3_vl":
        found = looptrain.load(run).evaluate(
            str(held_out), scores=["stops"], max_new_tokens=6, forgetting=False
        )
        assert [row["answer"] for row in found.row_results] == expected
        assert found.row_results[0]["images"] == [str(tmp_path / "a.png")]


def test_dpo_has_a_reference_for_each_image(image_run, tmp_path):
    rows = [
        {"prompt": "What is it?", "chosen": "A pier.", "rejected": "No.", "image": f"{n}.png"} for n in "ab"
    ]
    constant = {"train.schedule": "constant", "train.warmup": 0, "method.name": "dpo"}
    config = image_run("qwen2_5_vl", FAST, constant, rows=rows)
    after_one = looptrain.train(
        image_run("qwen2_5_vl", FAST, constant, {"train.epochs": 1}, rows=rows, name="one")
    )
    processor = saved_processor(after_one.final, config.model.name)

    def margins(model):
        chats = [
            chat([row["image"], row["prompt"]], row[side]) for row in rows for side in ("chosen", "rejected")
        ]
        sums = torch.stack([answer_log_probs(model, processor, each, tmp_path).sum() for each in chats])
        return sums[0::2] - sums[1::2]

    expected = -torch.nn.functional.logsigmoid(
        0.1 * (margins(stock(config, after_one.final)) - margins(stock(config)))
    )
    assert curve(looptrain.train(config).output_dir) == pytest.approx(
        [0.693147, expected.mean().item()], rel=1e-4
    )


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_grpo_trains_on_what_it_sampled(image_run, family):
    """A random model samples the placeholder too, which must then count as text."""
    seen = []

    def length(prompts, completions, image, **_):
        seen.append((prompts[0], image[0]))
        return [len(each) for each in completions]

    method = {
        "method.name": "grpo",
        "method.rewards": [length],
        "method.max_new_tokens": 40,
        "method.beta": 0.1,
    }
    rows = [{"prompt": "What is it?", "image": f"{name}.png"} for name in "abc"]
    result = looptrain.train(image_run(family, FAST, method, {"train.epochs": 1}, rows=rows))
    assert not result.summary["fallbacks"] and seen[0][0] == "<image>What is it?" and ".png" in seen[0][1]
    assert (
        curve(result.output_dir, "train/sampler_gap")[0]
        < 1e-4
        < curve(result.output_dir, "train/grad_norm")[0]
    )


def test_an_episode_sees_its_image_in_every_turn(image_run):
    class Asking:
        def reset(self, image, **_):
            return " Be brief."

        def get_reply(self, answer):
            self.last = answer
            return "Sure?"

        def get_reward(self):
            return len(self.last) if hasattr(self, "last") else 0

    method = {
        "method.name": "grpo",
        "method.environment": Asking,
        "method.max_turns": 2,
        "method.group_size": 4,
    }
    method |= {"method.max_new_tokens": 150, "train.epochs": 1}
    rows = [{"prompt": "What is it?", "image": f"{name}.png"} for name in "abc"]
    with patch("looptrain.rollouts.sampler.known_stop_ids", lambda _: range(0, 250, 8)):
        result = looptrain.train(image_run("qwen3_5", FAST, method, rows=rows))
        assert curve(result.output_dir, "train/turns")[0] > 1.5 and not result.summary["fallbacks"]
        assert curve(result.output_dir, "train/sampler_gap")[0] < 1e-4
        asked = [rows[0] | {"image": str(result.output_dir.parent / "a.png")}]
        assert isinstance(looptrain.load(result.output_dir).predict(asked, 150)[0], str)


def test_nf4_leaves_a_trained_tower_unquantized_and_merges(image_run, capsys):
    changes = {"model.quantization": "nf4", "images.train_tower": True, "export.formats": ["merged"]}
    looptrain.train(image_run("llava", FAST, changes, {"train.epochs": 1}))
    assert "checked: float16 in Transformers" in capsys.readouterr().err


def test_a_model_that_the_tree_gets_wrong_trains_padded_and_one_that_nothing_fits_stops(
    image_run, monkeypatch
):
    expected = curve(looptrain.train(image_run("gemma3", FAST, name="right")).output_dir)
    monkeypatch.setattr(inputs, "_rest_of_run", lambda is_image: 0 * is_image)
    result = looptrain.train(image_run("gemma3", FAST))
    assert "with an image" in result.summary["fallbacks"]["tree packing"]
    assert curve(result.output_dir) == pytest.approx(expected, rel=1e-3)
    monkeypatch.setattr(inputs, "both_ways_layers", lambda config: None)
    with pytest.raises(InputError, match="gemma3 cannot be given images here.*losses differed"):
        looptrain.train(image_run("gemma3", FAST, name="wrong"))


def test_from_a_folder_of_pictures_to_predictions(seeing_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed in range(12):
        Path("pets", name := ("cat", "dog")[seed % 2]).mkdir(parents=True, exist_ok=True)
        picture(seed).save(f"pets/{name}/{seed}.png")
    assert cli.main(["init", "pets", "--model", str(seeing_model()), "--prompt", "Who?"]) == 0
    assert cli.main(["inspect", "--config", "pets.toml"]) == 0
    assert "12 different ones, of 4 tokens" in capsys.readouterr().out
    quick = [
        "--train.max_steps",
        "1",
        "--log.trackers",
        "[]",
        "--eval.forgetting",
        "false",
        "--eval.samples",
        "0",
    ]
    assert cli.main(["train", "--config", "pets.toml", *quick]) == 0

    shutil.move("pets/cat", "new")
    Path("new/broken.png").write_text("")
    assert (
        cli.main(["predict", "runs/pets", "--data", "new", "--out", "o.jsonl", "--max-new-tokens", "2"]) == 0
    )
    rows = [json.loads(line) for line in Path("o.jsonl").read_text().splitlines()]
    assert [row["image"] for row in rows if row["prediction"] is None] == ["broken.png"] and len(rows) == 7
    write_jsonl(Path("blind.jsonl"), [{"prompt": "Who?"}])
    assert cli.main(["predict", "runs/pets", "--data", "blind.jsonl", "--out", "b.jsonl"]) == 2
    assert cli.main(["chat", "runs/pets", "--prompt", "Who?"]) == 2
    assert "Show one with --image" in capsys.readouterr().err
    with patch("builtins.input", side_effect=["Who?", EOFError]):
        assert cli.main(["chat", "runs/pets"]) == 0
    out, err = capsys.readouterr()
    assert not out and "Show one with /image" in err

    write_jsonl(Path("asked.jsonl"), [{"image": "new/0.png", "question": "Where?"}])
    asking = ["predict", "runs/pets", "--data", "asked.jsonl", "--max-new-tokens", "2"]
    assert cli.main([*asking, "--out", "c.jsonl"]) == 2
    assert "add --columns prompt=question" in capsys.readouterr().err
    assert cli.main([*asking, "--out", "c.jsonl", "--columns", "prompt=question"]) == 0
    assert cli.main([*asking, "--out", "d.jsonl", "--prompt", "Who?"]) == 0
    assert json.loads(Path("d.jsonl").read_text())["prediction"] == rows[0]["prediction"]
    assert (
        cli.main(["export", "runs/pets", "--format", "merged"]) == 0
    )  # though some of its images have moved


@pytest.mark.parametrize("data_text", [False, True])
def test_images_reach_wandb_only_as_the_datas_text(image_run, tmp_path, data_text):
    changes = {
        "log.trackers": ["wandb"],
        "log.data_text": data_text,
        "data.eval_path": str(tmp_path / "run.jsonl"),
    }
    looptrain.train(
        image_run("llava", changes, {"eval.samples": 1, "eval.max_new_tokens": 1, "train.max_steps": 1})
    )
    tables = [file.read_text() for file in tmp_path.glob("run/wandb/**/*.table.json")]
    assert any("images" in json.loads(table)["columns"] for table in tables) == data_text


def test_a_later_stage_on_text_still_sees_images_as_it_learnt_to(image_run):
    first = looptrain.train(image_run("idefics3", LORA, {"images.max_tokens": 4}))
    later = looptrain.train(
        image_run("idefics3", LORA, {"model.name": str(first.output_dir)}, rows=sums(4), name="text")
    )
    saved = json.loads((later.final / "preprocessor_config.json").read_text())
    assert saved["size"] == {"longest_edge": 32}
