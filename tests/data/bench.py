"""Prepare rows with a small tokenizer, and read the result back as text."""

import importlib.util
import itertools
import re
from itertools import groupby
from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from looptrain.config.load import build_config
from looptrain.data.prepare import prepare_data
from tests.tiny import TEMPLATE, make_tokenizer, write_jsonl

END = "<|im_end|>"
_PIECES = ["tide", "Pier 4", "marée", "東の", "🦀", '"so"', "{x}", "{{y}}"]
_PIECES += ["a,b", "[1]", "\\n", "<b>", "1.50", "two\nlines"]
words = st.lists(st.sampled_from(_PIECES), min_size=1, max_size=3).map(" ".join)
seeded = settings(
    derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)


def trl_template(name):
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return (folder / f"{name}.jinja").read_text(encoding="utf-8")


def word_tokenizer(template=None):
    """In the manner of SentencePiece: it adds BOS and a leading space, and ' red' is one token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = [chr(code) for code in (10, *range(33, 127))]
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(["Colour: red", "the red sky is blue"] * 3, trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*texts, **more):
    return {
        "messages": [say(role, text) for role, text in zip(itertools.cycle(("user", "assistant")), texts)],
        **more,
    }


def examples(split):
    return [example for index in range(len(split)) for example in split.examples(index)]


def texts(data, split=None):
    return [
        data.tokenizer.decode(e.input_ids.tolist()) for e in examples(data.train if split is None else split)
    ]


def targets(data):
    """Each run of targets in the training split, as text."""
    return [
        data.tokenizer.decode([token for token, _ in run])
        for example in examples(data.train)
        for is_target, run in groupby(
            zip(example.input_ids.tolist(), example.is_target, strict=True), lambda pair: pair[1]
        )
        if is_target
    ]


def exchanges(data):
    """Each trained answer with the user's message before it, under the tiny tokenizer's template."""
    asked = r"(?s)<\|im_start\|>user\n(.*?)<\|im_end\|>"
    found = []
    for example in examples(data.train):
        starts = [at for at in range(1, len(example)) if example.is_target[at] > example.is_target[at - 1]]
        prompts = data.tokenizer.batch_decode([example.input_ids[:at].tolist() for at in starts])
        found += [re.findall(asked, prompt)[-1] for prompt in prompts]
    return list(zip(found, [text.removesuffix(END) for text in targets(data)], strict=True))


class Bench:
    def __init__(self, folder):
        self.folder, self._numbers = folder, itertools.count()

    def file(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            return write_jsonl(path, content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def __call__(self, rows=None, *, template=TEMPLATE, tokenizer=None, model=None, train=None, **data):
        location = self.folder / f"tokenizer-{next(self._numbers)}"
        (tokenizer or make_tokenizer(template)).save_pretrained(location)
        if rows is not None:
            data["path"] = str(self.file("rows.jsonl", rows) if isinstance(rows, list) else rows)
        model = {"name": str(location)} | (model or {})
        self.config = build_config({"model": model, "data": {"eval_size": 0} | data, "train": train or {}})
        return prepare_data(self.config, model["name"], None)
