"""The GGUF file of a run on images sees them as training did, or it is not made."""

import json
import os
import shutil

import gguf
import pytest
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer

import looptrain
from looptrain.errors import InputError, LooptrainError
from looptrain.export.formats import export_run
from looptrain.export.gguf import llama_cpp
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.gguf.write import write_gguf
from looptrain.runs.stored import StoredRun
from tests.export.runs import checks_of, needs, needs_gguf
from tests.images.families import chat
from tests.runs import LORA

pytestmark = needs_gguf


@pytest.mark.parametrize(
    ("format", "programs", "message"),
    [
        ("ollama", [], "would be blind. Export it as gguf or merged"),
        ("gguf", [], "only llama-server can check"),
        ("gguf", ["llama-server"], "(?s)merged.*convert_hf_to_gguf.py is not on PATH"),
        ("gguf", ["llama-server", llama_cpp.SCRIPT], "does not know this architecture's tower"),
    ],
)
def test_a_blind_export_is_refused_before_training(
    image_run, tmp_path, monkeypatch, format, programs, message
):
    listing = "TEXT models: Idefics3ForConditionalGeneration MMPROJ models: Gemma3ForConditionalGeneration"
    for name in programs:
        (tmp_path / name).write_text(f"print({listing!r})")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=message):
        looptrain.train(image_run("idefics3", {"export.formats": [format], "images.max_tokens": 20}))
    assert not (tmp_path / "run").exists()


def test_images_that_keep_their_own_sizes_are_refused(image_run):
    with pytest.raises(InputError, match="scale them all to one size.*images.max_tokens"):
        looptrain.train(image_run("idefics3", {"export.formats": ["gguf"]}))


def write_tower(merged, file, longest_edge=None, scale=1):
    """What llama.cpp's converter writes with --mmproj for the tiny Idefics3, unless it is told otherwise."""
    model = AutoModelForImageTextToText.from_pretrained(merged).float()
    tower, writer = model.config.vision_config, gguf.GGUFWriter(file, "clip")
    saved = json.loads((merged / "preprocessor_config.json").read_text())["size"]["longest_edge"]
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    for name, value in {
        "projection_dim": model.config.text_config.hidden_size,
        "image_size": tower.image_size,
        "patch_size": tower.patch_size,
        "embedding_length": tower.hidden_size,
        "feed_forward_length": tower.intermediate_size,
        "block_count": tower.num_hidden_layers,
        "head_count": tower.num_attention_heads,
        "attention_layernorm_eps": tower.layer_norm_eps,
        "projector_scale_factor": model.config.scale_factor,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "use_gelu": True,
        "preproc_image_size": longest_edge or saved,
    }.items():
        getattr(writer, f"add_vision_{name}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, tower.num_hidden_layers)
    for name, weight in model.state_dict().items():
        if "vision_model" in name or "connector" in name:
            weight = weight * scale if "connector" in name else weight
            # llama.cpp takes a tower whose two widths are equal for an old file, and swaps these layers.
            name = name.replace("fc1", "fc2") if "fc1" in name else name.replace("fc2", "fc1")
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def faults(monkeypatch):
    """Stands in for the converter, which conda's llama.cpp lacks. What is put here goes to `write_tower`."""

    def convert(merged, *arguments):
        if not arguments:
            return "MMPROJ models: Idefics3ForConditionalGeneration"
        file = arguments[arguments.index("--outfile") + 1]
        if "--mmproj" in arguments:
            return write_tower(merged, file, **faults)
        write_gguf(
            merged, LlamaCppTokenizer(AutoTokenizer.from_pretrained(merged), False, False), [2], "F16", file
        )

    faults = {}
    monkeypatch.setattr(llama_cpp, "run_converter", convert)
    return faults


@pytest.fixture
def trained(image_run, seeing_model, tmp_path):
    """`trained(max_tokens)` is a run on squares of one colour, which every program scales alike."""
    base = shutil.copytree(seeing_model(), tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens("\n\n")  # llama.cpp needs it as one token
    tokenizer.save_pretrained(base)
    for colour in ("red", "blue"):
        Image.new("RGB", (64, 64), colour).save(tmp_path / f"{colour}.png")
    chats = [chat(["red.png", "Is it ", "blue.png", "?"], "No, né."), chat("What is 2 plus 3?", "5")]

    def run(max_tokens):
        changes = {"model.name": str(base), "images.max_tokens": max_tokens, "train.max_steps": 1}
        config = image_run("idefics3", LORA, changes, rows=[{"messages": each} for each in chats])
        return StoredRun(looptrain.train(config).output_dir)

    return run


@needs("llama-server")
def test_the_pair_is_checked_with_the_images(trained, faults, capsys):
    run = trained(20)
    out = export_run(run, "gguf", gguf_type="F16")
    assert sorted(os.listdir(out)) == [
        "README.md",
        "looptrain-export.json",
        "mmproj.gguf",
        "model.gguf",
        "prompting.json",
    ]
    assert "1 of the 2 prompts have images" in checks_of(out).partition("F16 in llama.cpp")[2]
    assert f"--model {out / 'model.gguf'} --mmproj {out / 'mmproj.gguf'}" in capsys.readouterr().err

    faults["scale"] = 0
    with pytest.raises(LooptrainError, match="F16 in llama.cpp differs"):
        export_run(run, "gguf", gguf_type="F16")
    faults["longest_edge"] = 96
    with pytest.raises(LooptrainError, match=r"makes \d+ tokens of a prompt"):
        export_run(run, "gguf", gguf_type="F16")


@needs("llama-server")
def test_a_picture_of_one_tile_is_not_shown_twice(trained, faults):
    run = trained(4)
    # The lengths are right. But the line break that llama.cpp adds moves a random model far.
    with pytest.raises(LooptrainError, match="F16 in llama.cpp differs"):
        export_run(run, "gguf", gguf_type="F16")
    faults["longest_edge"] = 32  # as the saved processor has it
    with pytest.raises(LooptrainError, match=r"makes \d+ tokens of a prompt"):
        export_run(run, "gguf", gguf_type="F16")
