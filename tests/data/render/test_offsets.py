"""The quick ways to tokens and their offsets, against the tokenizer's own."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from looptrain.data.render import spans
from looptrain.data.render.spans import Encoder
from tests.tiny import SMOL

PIECES = [
    "the",
    " the",
    "tide",
    "'s",
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "\r",
    ".",
    "?!",
    "(",
    "12",
    "3456",
    "東",
]
PIECES += ["🦀", "é", "e\u0301", "\u00a0", "<|im_end|>", "<|im_", "<tag>", "a b", "x" * 45]
# Digits in threes, and punctuation that takes the newlines after it, as in many recent models.
SPLIT = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def trained(pattern=SPLIT, added=(), normalizer=None):
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizer
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated")]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator([first + second for first in PIECES[:16] for second in PIECES[:16]], trainer)
    backend.add_special_tokens(["<|im_end|>"])
    backend.add_tokens(list(added))
    return backend


BACKENDS = {
    "SmolLM2": lambda: Tokenizer.from_pretrained(SMOL),
    "with NFC and an added word": lambda: trained(added=["<tag>"], normalizer=normalizers.NFC()),
    "tokens that span words": lambda: trained(pattern=r"[^\n]+|\n"),
    "an added token with a space": lambda: trained(added=["a b"]),
    "an added token that takes the spaces after it": lambda: trained(
        added=[AddedToken("<tag>", rstrip=True)]
    ),
}


@pytest.mark.oldest
@pytest.mark.parametrize("name", BACKENDS)
def test_ids_and_offsets_are_the_tokenizers_own(name, monkeypatch):
    monkeypatch.setattr(spans, "_MOST_WORDS", 50)
    backend = BACKENDS[name]()
    backend.post_processor = None
    encoder = Encoder(backend)
    assert encoder._goes_by_words == (name in list(BACKENDS)[:2])

    @settings(derandomize=True, deadline=None, database=None, max_examples=120)
    @given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
    def check(text):
        (ids, starts, ends), expected = encoder.encode(text), backend.encode(text)
        assert ids.tolist() == expected.ids and list(zip(starts, ends, strict=True)) == expected.offsets

    check()
