import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from peft.tuners import lora
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from looptrain.cli import main
from looptrain.errors import InputError, LooptrainError
from looptrain.export.check import divergence
from looptrain.export.formats import export_run
from tests.export.runs import checks_of, finished_run, logits
from tests.tiny import sums, write_jsonl

ROUNDING = 0.01  # of logits that spread over about 1, with float16 weights


def reloaded(out):
    return AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)


@pytest.mark.parametrize(
    ("architecture", "quantization", "lora"),
    [
        pytest.param("llama", "none", {}, marks=pytest.mark.oldest),
        ("llama", "none", {"use_rslora": True, "use_dora": True, "modules_to_save": ["norm"]}),
        ("llama", "fp4", {"use_dora": True}),
        ("falcon", "nf4", {}),
        ("gpt2", "nf4", {}),
    ],
)
def test_merged_model_gives_the_trained_logits(tmp_path, tiny_model, architecture, quantization, lora):
    base = tiny_model(architecture)
    run, trained = finished_run(tmp_path, base, model={"quantization": quantization}, lora=lora)
    out = export_run(run, "merged")
    assert (logits(reloaded(base)) - logits(trained)).abs().max() > 20 * ROUNDING
    assert (logits(reloaded(out)) - logits(trained)).abs().max() < ROUNDING
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    assert {weight.dtype for weight in load_file(out / "model.safetensors").values()} == {torch.float16}
    assert "checked: float16 in Transformers" in checks_of(out)


def test_int8_is_merged_into_its_rounded_weights(tmp_path, tiny_model):
    run, trained = finished_run(tmp_path, tiny_model(), model={"quantization": "int8"})
    merged = reloaded(export_run(run, "merged")).model.layers[0].mlp.up_proj.weight
    layer = trained.base_model.model.model.layers[0].mlp.up_proj
    rounded = layer.base_layer.weight.data * layer.base_layer.weight.SCB[:, None] / 127
    expected = rounded + 2 * layer.lora_B["default"].weight @ layer.lora_A["default"].weight
    torch.testing.assert_close(merged, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("lora", "tied"),
    [
        ({"target_modules": ["q_proj"]}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
    ],
)
def test_a_tied_head_stays_tied_only_while_it_equals_the_embeddings(tmp_path, tiny_model, lora, tied):
    run, trained = finished_run(tmp_path, tiny_model(tie_word_embeddings=True), lora=lora)
    merged = reloaded(export_run(run, "merged"))
    assert merged.config.tie_word_embeddings is tied
    assert (logits(merged) - logits(trained)).abs().max() < ROUNDING


@pytest.mark.parametrize("tied", [True, False])
def test_added_tokens_stop_ids_and_template_survive(tmp_path, tiny_model, tied):
    base = tiny_model(vocab_size=259, tie_word_embeddings=tied)
    stops = ["<end>", "<|im_end|>"]
    run, trained = finished_run(tmp_path, base, model={"added_tokens": ["<end>"]}, stops=stops)
    out = export_run(run, "merged")
    merged, tokenizer = reloaded(out), AutoTokenizer.from_pretrained(out)
    ids = torch.tensor([tokenizer.encode("a<end>b")])
    assert ids[0, 1] == 259
    assert (logits(merged, ids) - logits(trained, ids)).abs().max() < ROUNDING
    assert merged.generation_config.eos_token_id == [259, 2]
    assert tokenizer.chat_template == (run.final / "chat_template.jinja").read_text()


def test_a_model_that_overflows_float16_is_written_in_bfloat16(tmp_path, tiny_model):
    base = reloaded(tiny_model())
    with torch.no_grad():
        base.model.layers[1].mlp.up_proj.weight *= 1e3
        base.model.layers[1].mlp.down_proj.weight *= 1e3
    base.save_pretrained(tmp_path / "base")
    AutoTokenizer.from_pretrained(tiny_model()).save_pretrained(tmp_path / "base")
    run, _ = finished_run(tmp_path / "run", tmp_path / "base")
    assert "checked: bfloat16" in checks_of(export_run(run, "merged"))


def test_an_export_that_lost_its_adapter_fails_and_keeps_the_earlier_one(tmp_path, tiny_model, monkeypatch):
    run, _ = finished_run(tmp_path, tiny_model())
    earlier = (export_run(run, "merged") / "model.safetensors").read_bytes()
    monkeypatch.setattr(lora.Linear, "merge", lambda layer: None)
    with pytest.raises(LooptrainError, match="failed its check.*nats a token"):
        export_run(run, "merged")
    assert (tmp_path / "merged" / "model.safetensors").read_bytes() == earlier
    assert not list(tmp_path.glob(".merged*"))


def test_only_an_earlier_export_is_replaced(tmp_path, tiny_model):
    run, _ = finished_run(tmp_path, tiny_model())
    out = export_run(run, "merged")
    assert export_run(run, "merged") == out
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode
    (out / "notes.txt").write_text("mine")
    for target in (out, run.final, run.path, run.config_file, run.config_file / "below"):
        with pytest.raises(InputError, match="--out"):
            export_run(run, "merged", target, overwrite=True)
    assert (out / "notes.txt").read_text() == "mine"


def test_another_runs_export_or_an_edited_one_needs_overwrite(tmp_path, tiny_model, capsys):
    first, second = (finished_run(tmp_path / name, tiny_model())[0] for name in "ab")
    out, inside = export_run(first, "merged", tmp_path / "out"), export_run(first, "merged")
    assert export_run(first, "merged", out) == out
    for taken in out, inside:
        with pytest.raises(InputError, match="not known to be an export of this run.*--overwrite"):
            export_run(second, "merged", taken)
    (out / "generation_config.json").write_text("{}")
    with pytest.raises(InputError, match="generation_config.json has changed.*--overwrite"):
        export_run(first, "merged", out)
    assert (out / "generation_config.json").read_text() == "{}"
    assert main(["export", str(second.path), "--format", "merged", "--out", str(inside), "--overwrite"]) == 0
    with pytest.raises(InputError, match="not known to be an export of this run"):
        export_run(first, "merged")


def test_an_earlier_releases_export_in_the_runs_folder_is_replaced(tmp_path, tiny_model):
    run, _ = finished_run(tmp_path / "run", tiny_model())
    for out in run.path / "merged", tmp_path / "elsewhere":
        out.mkdir()
        (out / "config.json").write_text("{}")
        (out / "looptrain-export.json").write_text('{"format": "merged", "files": ["config.json"]}')
    assert (export_run(run, "merged") / "model.safetensors").exists()
    with pytest.raises(InputError, match="--overwrite"):
        export_run(run, "merged", tmp_path / "elsewhere")


def test_an_export_never_replaces_the_runs_own_base(tmp_path, tiny_model):
    base = export_run(finished_run(tmp_path / "first", tiny_model())[0], "merged")
    second, _ = finished_run(tmp_path / "second", base)
    with pytest.raises(InputError, match="would overwrite an input.*--out"):
        export_run(second, "merged", base, overwrite=True)


def test_command_prints_the_folder_and_the_difference(tmp_path, tiny_model, capsys, monkeypatch):
    monkeypatch.setattr("looptrain.terminal.shows_bars", lambda: True)  # a log shows only slow work
    finished_run(tmp_path / "run", tiny_model())
    command = ["export", str(tmp_path / "run"), "--format", "merged", "--out", str(tmp_path / "a" / "b")]
    assert main(command) == 0
    printed = capsys.readouterr()
    assert printed.out == f"{tmp_path / 'a' / 'b'}\n"
    assert "differs from the trained model by" in printed.err
    assert "Writing the weights" in printed.err and "Checking the export" in printed.err
    assert main([*command[:-1], str(tmp_path / "red\x1b[31m")]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'red'}\\x1b[31m\n"
    assert main([*command, "--type", "Q4_0"]) == 2


@pytest.mark.parametrize("lora", ["", "lora = {}"])
def test_training_ends_with_the_export(tmp_path, tiny_model, monkeypatch, lora):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", [row | {"completion": "It is <sum>"} for row in sums(12)])
    (tmp_path / "run.toml").write_text(f"""
        {lora}
        model = {{ name = '{tiny_model(vocab_size=259)}', added_tokens = ["<sum>"] }}
        data = {{ path = "rows.jsonl", eval_size = 2 }}
        train = {{ output_dir = "run", max_steps = 3, learning_rate = 1e-2, precision = "fp32" }}
        log = {{ trackers = [] }}
        export = {{ formats = ["merged"] }}
    """)
    assert main(["--config", "run.toml"]) == 0
    stock = (AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained("run/final")
    ids = torch.tensor([[1, 40, 259, 41]])
    assert (logits(reloaded("run/merged"), ids) - logits(stock, ids)).abs().max() < ROUNDING


def test_divergence_is_kl_with_the_unlisted_tokens_as_one():
    p, q = torch.tensor([0.5, 0.2, 0.2, 0.1]), torch.tensor([0.1, 0.6, 0.1, 0.2])
    expected = torch.distributions.kl_divergence(
        torch.distributions.Categorical(torch.tensor([0.2, 0.1, 0.7])),
        torch.distributions.Categorical(torch.tensor([0.6, 0.2, 0.2])),
    )
    assert divergence(p.log(), {1: q[1].log(), 3: q[3].log()}) == pytest.approx(float(expected), abs=1e-6)
