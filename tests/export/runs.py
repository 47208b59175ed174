"""Finished runs made with stock PEFT, tokenizers of each family, and a private Ollama."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from dataclasses import asdict

import peft
import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from looptrain.compat import TRANSFORMERS_FOR_GGUF, missing_library
from looptrain.config.load import as_toml, build_config
from looptrain.data.prompting import Prompting
from looptrain.data.render.template import Template
from looptrain.export.programs import free_port, is_up
from looptrain.inference.prompter import conversation
from looptrain.model.base import find_base
from looptrain.model.load import grow_vocabulary, load_model
from looptrain.runs.stored import StoredRun
from tests import tiny

QUESTIONS = ["What is 1234 plus 56?", "It's  naïve,\nisn't it?", "Name the colour of the sea."]
IDS = torch.tensor([[5, 40, 41, 97, 12, 200, 33, 64, 65, 130, 7, 19]])
_CORPUS = [*QUESTIONS, *(" ".join(row.values()) for row in tiny.sums(300)), "user system assistant [INST]"]
_NO_GGUF = missing_library("GGUF", "transformers", TRANSFORMERS_FOR_GGUF)
needs_gguf = pytest.mark.skipif(bool(_NO_GGUF), reason=str(_NO_GGUF))


def needs(*programs):
    """Marks a test that runs these programs as slow, and skips it without them."""
    missing = [program for program in programs if not shutil.which(program)]
    skip = pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)} on PATH")
    return lambda test: pytest.mark.slow(skip(test))


def finished_run(path, base, *, model=None, lora=None, system=None, style="chat", stops=None):
    """A run whose adapter is random and far from zero. Returns it and the model that was saved."""
    config = build_config(
        {
            "model": {"name": str(base)} | (model or {}),
            "lora": {},
            "data": {"path": "rows.jsonl"},
            "train": {"output_dir": str(path), "precision": "fp32"},
        }
    )
    found = find_base(config.model)
    tokenizer = AutoTokenizer.from_pretrained(found.location, **found.options)
    trained = load_model(found, config.model, "eager", torch.float32, torch.device("cpu"))
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | (lora or {})
    if tokenizer.add_tokens(config.model.added_tokens):
        grow_vocabulary(trained, len(tokenizer))
        options["trainable_token_indices"] = tokenizer.convert_tokens_to_ids(config.model.added_tokens)
    torch.manual_seed(1)
    trained = peft.get_peft_model(trained, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    with torch.no_grad():
        for weight in trained.parameters():
            if weight.requires_grad:
                weight += 0.05 * torch.randn_like(weight)

    folder = StoredRun(path)
    trained.save_pretrained(folder.final, save_embedding_layers=False)
    tokenizer.save_pretrained(folder.final)
    stop_ids = tokenizer.convert_tokens_to_ids(stops or [tokenizer.eos_token])
    GenerationConfig(eos_token_id=stop_ids).save_pretrained(folder.final)
    (folder.final / "prompting.json").write_text(json.dumps(asdict(Prompting(style, stop_ids, system))))
    rows = []
    for question in QUESTIONS:
        question += "".join(config.model.added_tokens)
        if style == "chat":
            messages = conversation([question], system)
            prompt = tokenizer.encode(
                Template(tokenizer).render(messages, prompt=True), add_special_tokens=False
            )
        else:
            prompt = tokenizer.encode(question + "\n")
        rows.append({"prompt": prompt, "reference": tokenizer.encode("It is 7", add_special_tokens=False)})
    folder.prompts.write_text(json.dumps(rows))
    folder.config_file.write_text(as_toml(config), encoding="utf-8")
    folder.summary_file.record_status("finished", None)
    return folder, trained


@torch.no_grad()
def logits(model, ids=IDS):
    return model(input_ids=ids).logits.float()


def checks_of(out):
    return "\n".join(json.loads((out / "looptrain-export.json").read_text())["checks"])


def byte_level_tokenizer(splitter, template=tiny.TEMPLATE, adds_bos=False):
    """Like Llama 3's, Qwen's or Mistral Nemo's, with merges learnt from synthetic rows."""
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    backend = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[splitter]), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    special = ["<|endoftext|>", "<s>", "<|im_end|>", "<|im_start|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=380, special_tokens=special, initial_alphabet=alphabet)
    backend.train_from_iterator(_CORPUS, trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokens = {"bos_token": "<s>", "eos_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **tokens)


def sentencepiece_tokenizer(template, space_after_special):
    """Like TinyLlama's and Mistral's: BPE over characters, with bytes for the unknown ones."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(_CORPUS, trainers.BpeTrainer(vocab_size=120))
    learnt = json.loads(learner.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, list(map(tuple, learnt["merges"])), byte_fallback=True))
    if space_after_special:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(tokens[:3])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


# Synthetic templates in the manner of Zephyr's, and of those that put the system prompt in the last turn.
PLAIN_ROLES = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + eos_token + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
)
LATE_SYSTEM = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}"
    "{{ m.content }} [/INST]{% elif m.role == 'assistant' %} {{ m.content + eos_token }}"
    "{% endif %}{% endfor %}"
)
_ROPE = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3 = _ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama3": (
        "llama",
        lambda: byte_level_tokenizer("llama-bpe", "{{ bos_token }}" + tiny.TEMPLATE, adds_bos=True),
        {"rope_parameters": _LLAMA3, "tie_word_embeddings": True},
    ),
    "tinyllama": ("llama", lambda: sentencepiece_tokenizer(PLAIN_ROLES, False), {}),
    "mistral": ("mistral", lambda: sentencepiece_tokenizer(LATE_SYSTEM, True), {"sliding_window": None}),
    "nemo": (
        "mistral",
        lambda: byte_level_tokenizer("tekken", LATE_SYSTEM, adds_bos=True),
        {"sliding_window": None, "head_dim": 32},
    ),
    "stretched": (
        "llama",
        lambda: byte_level_tokenizer("gpt-4o"),
        {
            "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
            "attention_bias": True,
        },
    ),
    "qwen2": (
        "qwen2",
        lambda: byte_level_tokenizer("qwen2"),
        {"rope_parameters": _ROPE | {"rope_type": "yarn"}},
    ),
    "qwen3": ("qwen3", lambda: byte_level_tokenizer("qwen2"), {"head_dim": 32, "tie_word_embeddings": True}),
}


def save_family(folder, family, **more):
    architecture, make_tokenizer, changes = FAMILIES[family]
    model = tiny.make_model(architecture, **{"vocab_size": 384} | changes | more)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # biases start at 0 and norms at 1, which would hide a lost one
                weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@contextmanager
def running_ollama(home):
    """Yields the variables that lead to it."""
    own = {"OLLAMA_HOST": f"127.0.0.1:{free_port()}", "OLLAMA_MODELS": str(home / "models")}
    environment = os.environ | own | {"HOME": str(home), "USERPROFILE": str(home), "OLLAMA_NO_CLOUD": "1"}
    with (home / "log.txt").open("w") as log:
        server = subprocess.Popen(["ollama", "serve"], env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 60
        while not is_up(f"http://{own['OLLAMA_HOST']}/api/version"):
            assert server.poll() is None and time.monotonic() < deadline, (home / "log.txt").read_text()
            time.sleep(0.1)
        yield own
    finally:
        server.terminate()
        server.wait()
