"""A merge and a full fine-tune keep every tensor and file of the base, however that stores them."""

import json
import re
import shutil
import weakref

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

import looptrain
from looptrain import loop
from looptrain.compat import PEFT_FOR_EXPERTS, missing_library
from looptrain.export.formats import export_run
from looptrain.model.stored.files import WeightFiles
from looptrain.model.stored.model import streamed_model
from looptrain.model.stored.write import copy_processor_and_code
from tests.data.bench import chat
from tests.export.runs import IDS, checks_of, finished_run, logits
from tests.reference import mean_loss
from tests.runs import LORA, curve, launch_jobs, planned
from tests.tiny import TEMPLATE, make_model, make_tokenizer, save_model, write_jsonl
from tests.tool_rows import tool

ROUNDING = 0.01  # of logits that spread over about 1, with float16 weights
QUICK = {"train.max_steps": 1, "train.warmup": 0, "train.learning_rate": 1e-2, "train.packing": "padded"}
EXPORTED = QUICK | {"export.formats": ["merged"]}
PROCESSOR = '{"image_mean": [0.25, 0.5, 0.75]}'
_NO_EXPERTS = missing_library("experts", "peft", PEFT_FOR_EXPERTS)


def tensors(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def rewrite(folder, weights, **settings):
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))


def reloaded(folder, auto=AutoModelForCausalLM, **options):
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not report["missing_keys"]
    return model


def multimodal_base(folder, architecture):
    """With a processor's file, and a tensor that no class loads."""
    save_model(folder, architecture)
    rewrite(folder, tensors(folder) | {"mtp.fc.weight": torch.randn(3, 5).bfloat16()})
    (folder / "preprocessor_config.json").write_text(PROCESSOR)
    return folder


def assert_is_whole(folder, base, config, tolerance):
    written, original = tensors(folder), tensors(base)
    assert {key: each.shape for key, each in written.items()} == {
        key: each.shape for key, each in original.items()
    }
    beside_text = [key for key in original if re.search("vis|audio|multi_modal|mtp", key)]
    assert len(beside_text) > 5
    torch.testing.assert_close(
        *({key: each[key] for key in beside_text} for each in (written, original)), rtol=0, atol=0
    )
    assert (folder / "preprocessor_config.json").read_text() == PROCESSOR
    first, last = curve(config.train.output_dir, "eval/loss")
    assert abs(first - last) > 0.05
    loss = mean_loss(reloaded(folder, AutoModelForImageTextToText), planned(config)[1])
    assert float(loss) == pytest.approx(last, abs=tolerance)


@pytest.mark.parametrize("architecture", ["gemma3", "gemma4", "qwen3_5", "mistral3"])
def test_a_multimodal_merge_has_the_runs_loss_on_the_bases_own_class(tiny_run, tmp_path, architecture):
    base = multimodal_base(tmp_path / "base", architecture)
    config = tiny_run(LORA, EXPORTED, {"model.name": str(base)})
    result = looptrain.train(config)
    assert_is_whole(result.output_dir / "merged", base, config, 2e-3)

    usage = re.search("```python\n(.*?)```", (result.final / "README.md").read_text(), re.DOTALL)[1]
    exec(usage, names := {"folder_or_hub_id": str(result.final)})
    loss = mean_loss(names["model"], planned(config)[1])
    assert float(loss) == pytest.approx(curve(result.output_dir, "eval/loss")[-1], abs=1e-4)


def test_under_fsdp_the_result_is_whole_and_its_export_is_checked(tiny_run, tmp_path):
    base = multimodal_base(tmp_path / "base", "qwen3_5")
    common = EXPORTED | {"model.name": str(base), "train.sharding": "fsdp"}
    full, adapter = tiny_run(common, name="full"), tiny_run(common, LORA, name="adapter")
    done = launch_jobs(2, [full, adapter], tmp_path)
    assert done.returncode == 0, done.stderr
    assert_is_whole(tmp_path / "full/final", base, full, 1e-4)
    for name, config in ("full", full), ("adapter", adapter):
        assert_is_whole(tmp_path / name / "merged", base, config, 2e-3)
        assert "not checked" not in checks_of(tmp_path / name / "merged")


@pytest.mark.skipif(bool(_NO_EXPERTS), reason=str(_NO_EXPERTS))
@pytest.mark.parametrize("architecture", ["mixtral", "gpt_oss"])
def test_adapted_experts_are_stored_as_the_base_stores_them(tmp_path, tiny_model, architecture):
    base = tiny_model(architecture)
    lora = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    run, _ = finished_run(tmp_path, base, lora=lora)
    out = export_run(run, "merged")
    assert tensors(out).keys() == tensors(base).keys()
    expected = PeftModel.from_pretrained(reloaded(base), run.final).merge_and_unload().state_dict()
    name = "model.layers.1.mlp.experts.down_proj"
    assert (expected[name] - reloaded(base).state_dict()[name]).abs().max() > 0.01
    torch.testing.assert_close(reloaded(out).state_dict(), expected, rtol=1e-3, atol=1e-5)


def test_quantized_experts_are_merged_as_they_were_rounded(tiny_run, tiny_model):
    base = tiny_model("qwen3_moe")
    changes = {"model.name": str(base), "model.quantization": "nf4", "lora.targets": "all-linear"}
    result = looptrain.train(tiny_run(LORA, EXPORTED, changes))
    key = "model.layers.0.mlp.experts.1.down_proj.weight"
    written, original = tensors(result.output_dir / "merged")[key], tensors(base)[key]
    assert len(written.flatten()[:64].unique()) <= 16 and 0 < (written - original).abs().max() < 0.1


def in_fp8(folder):
    weights, plain = {}, {}
    for key, weight in tensors(folder).items():
        weights[key] = plain[key] = weight
        if key.endswith("proj.weight"):
            scales = 2.0 ** -torch.randint(6, 9, (weight.shape[0] // 16, weight.shape[1] // 16))
            spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
            weights[key], weights[f"{key}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            plain[key] = weights[key].float() * spread
    rewrite(folder, weights, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    return plain


def in_mxfp4(folder):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    weights, plain = tensors(folder), tensors(folder)
    for key in [key for key in plain if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(key).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        weights[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        weights[f"{key}_scales"] = torch.full(codes.shape[:-1], 127 - 5, dtype=torch.uint8)
        plain[key] = (values[codes] / 32).flatten(2).mT
    rewrite(folder, weights, quantization_config={"quant_method": "mxfp4"})
    return plain


def in_bitsandbytes(folder, **options):
    def quantized():
        return AutoModelForCausalLM.from_pretrained(
            original, quantization_config=BitsAndBytesConfig(**options), device_map="cpu"
        )

    original = shutil.copytree(folder, folder.with_name("original"))
    quantized().save_pretrained(folder)
    return quantized().dequantize().state_dict()


@pytest.mark.parametrize(
    ("architecture", "pack"),
    [
        ("qwen3_moe", in_fp8),
        ("gpt_oss", in_mxfp4),
        ("llama", lambda folder: in_bitsandbytes(folder, load_in_4bit=True, bnb_4bit_use_double_quant=True)),
        ("llama", lambda folder: in_bitsandbytes(folder, load_in_8bit=True)),
    ],
    ids=["fp8", "mxfp4", "4 bits", "8 bits"],
)
def test_a_base_that_is_stored_quantized_is_unpacked(tmp_path, architecture, pack):
    base = save_model(tmp_path / "base", architecture)
    expected = pack(base)
    run, trained = finished_run(tmp_path / "run", base, lora={"target_modules": ["q_proj"]})
    for index, layer in enumerate(trained.base_model.model.model.layers):
        a, b = (
            each["default"].weight for each in (layer.self_attn.q_proj.lora_A, layer.self_attn.q_proj.lora_B)
        )
        expected[f"model.layers.{index}.self_attn.q_proj.weight"] += 2 * (b @ a).detach()
    out = export_run(run, "merged")
    torch.testing.assert_close(tensors(out), expected, rtol=1e-3, atol=1e-5, check_dtype=False)
    assert "quantization_config" not in (out / "config.json").read_text()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_base_without_its_prefix_keeps_its_names(tmp_path, zipped):
    base = save_model(tmp_path / "base", "gpt2")
    weights = {key.removeprefix("transformer."): weight for key, weight in tensors(base).items()}
    (base / "model.safetensors").unlink()
    torch.save(weights, base / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    run, trained = finished_run(tmp_path / "run", base)
    out = export_run(run, "merged")
    assert tensors(out).keys() == weights.keys()
    assert (logits(reloaded(out)) - logits(trained)).abs().max() < ROUNDING


def test_an_export_holds_a_few_matrices_at_a_time_and_keeps_the_shards(tmp_path, monkeypatch):
    base = tmp_path / "base"
    make_model(num_hidden_layers=6).save_pretrained(base, max_shard_size="300KB")
    make_tokenizer().save_pretrained(base)
    run, trained = finished_run(tmp_path / "run", base)
    read, storages, held = WeightFiles.read, [], []

    def counting(files, key):
        tensor = read(files, key)
        if tensor.ndim > 1:
            storages.append(weakref.ref(tensor.untyped_storage()))
            held.append(sum(storage() is not None for storage in storages))
        return tensor

    monkeypatch.setattr(WeightFiles, "read", counting)
    out = export_run(run, "merged")
    assert len(held) > 100 and 1 <= max(held) <= 2
    before, after = (json.loads((each / "model.safetensors.index.json").read_text()) for each in (base, out))
    assert before["weight_map"] == after["weight_map"] and len(set(after["weight_map"].values())) > 2
    assert (logits(reloaded(out)) - logits(trained)).abs().max() < ROUNDING


@pytest.mark.parametrize("architecture", ["falcon_h1", "qwen3_next"])
def test_a_streamed_model_computes_what_a_loaded_one_does(tiny_model, architecture):
    folder = tiny_model(architecture)
    with torch.no_grad():
        streamed = streamed_model(folder)(input_ids=IDS, use_cache=False).logits
    torch.testing.assert_close(streamed, logits(reloaded(folder)), rtol=1e-4, atol=1e-4)


def test_a_base_with_code_of_its_own_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    base = save_model(tmp_path / "base")
    (base / "factor.py").write_text("FACTOR = 2.0\n")
    (base / "doubling.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "from .factor import FACTOR\n"
        "class Config(LlamaConfig):\n"
        "    model_type = 'doubling'\n"
        "class Model(LlamaForCausalLM):\n"
        "    config_class = Config\n"
        "    def forward(self, **inputs):\n"
        "        output = super().forward(**inputs)\n"
        "        output.logits = FACTOR * output.logits\n"
        "        return output\n"
    )
    classes = {"AutoConfig": "doubling.Config", "AutoModelForCausalLM": "doubling.Model"}
    rewrite(base, tensors(base), model_type="doubling", auto_map=classes)
    run, trained = finished_run(tmp_path / "run", base, model={"trust_remote_code": True})
    out = looptrain.load(run.path, trust_code=True).export("merged")
    shutil.rmtree(base)
    assert (logits(reloaded(out, trust_remote_code=True)) - logits(trained)).abs().max() < 2 * ROUNDING


def test_a_processors_own_template_is_trained_and_gets_the_adaptations(tiny_run, tmp_path):
    base = save_model(tmp_path / "base", "gemma3", template=None)
    (base / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    tools = [tool("f", "Gives it.", [])]
    rows = write_jsonl(tmp_path / "rows.jsonl", [chat(f"{n}?", "Yes.", tools=tools) for n in range(9)])
    result = looptrain.train(tiny_run(EXPORTED, LORA, {"model.name": str(base), "data.path": str(rows)}))
    template = json.loads((result.output_dir / "merged/chat_template.json").read_text())["chat_template"]
    trained = make_tokenizer().decode(
        json.loads((result.output_dir / "prompts.json").read_text())[0]["prompt"]
    )
    question = {"role": "user", "content": re.search(r"\d\?", trained)[0]}
    options = {"tools": tools, "add_generation_prompt": True, "tokenize": False}
    assert make_tokenizer(template).apply_chat_template([question], **options) == trained
    assert "<|im_start|>" in trained and "Gives it." in trained


def test_only_the_code_that_a_config_names_is_copied(tmp_path):
    (tmp_path / "config.json").write_text('{"auto_map": {"AutoModel": "modeling.Model"}}')
    for name, text in ("modeling", "from .layers import Layer"), ("layers", ""), ("my_upload", "KEY = 1"):
        (tmp_path / f"{name}.py").write_text(text)
    (tmp_path / "out").mkdir()
    copy_processor_and_code(tmp_path, tmp_path / "out")
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["layers.py", "modeling.py"]


def test_a_base_that_changes_during_a_full_fine_tune_gives_no_towers_to_the_result(
    tiny_run, tmp_path, monkeypatch
):
    base, train = multimodal_base(tmp_path / "base", "gemma3"), loop.train
    config, original = tiny_run(QUICK, {"model.name": str(base)}), (base / "config.json").read_text()
    with monkeypatch.context() as patch, pytest.raises(looptrain.InputError, match="changed during training"):
        changed = json.dumps(json.loads(original) | {"mm_tokens_per_image": 1})
        patch.setattr(loop, "train", lambda run: (train(run), (base / "config.json").write_text(changed)))
        looptrain.train(config)
    (base / "config.json").write_text(original)
    assert_is_whole(looptrain.train(config).final, base, config, 1e-4)
