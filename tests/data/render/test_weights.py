"""Weights on rows and turns, and prompts without an answer, from records to the cache."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.templates import tokenizer_for
from looptrain.config.schema import SourceSettings
from looptrain.data.formats.records import ChatRecord, PairRecord, PreferenceRecord, TextRecord, TokensRecord
from looptrain.data.render.renderer import Renderer
from looptrain.data.render.rows import Change, Dropped
from looptrain.data.render.template import Template
from looptrain.data.render.tokenizer import RenderSettings
from looptrain.errors import InputError
from tests.data.bench import END, say, trl_template
from tests.tiny import TEMPLATE, make_tokenizer
from tests.tool_rows import PARALLEL, TIDES

QUESTION, ANSWER = say("user", "q"), say("assistant", "a")


def renderer(template=TEMPLATE, max_length=9000, pairs_are_chats=True, **source):
    tokenizer = make_tokenizer(template)
    settings = RenderSettings(tokenizer, Template(tokenizer), [], max_length, pairs_are_chats=pairs_are_chats)
    return Renderer(settings, SourceSettings(**source))


def by_answer(row):
    """For each example, the distinct weights of each of its answers."""
    return [[set(e.token_weights[start:end].tolist()) for start, end in e.answer_spans] for e in row.examples]


def turns(*weights, **more):
    return [each for weight in weights for each in (QUESTION, ANSWER | {"weight": weight} | more)]


def test_a_rows_weight_multiplies_its_turns_and_0_is_no_target():
    record = ChatRecord(turns(3, 0, 1), weight=0.5)
    assert by_answer(renderer().render(record)) == [[{1.5}, {0.5}]]
    assert renderer().render(replace(record, weight=0)).dropped == Dropped.NO_WEIGHT
    assert renderer().render(ChatRecord(turns(2, 2), weight=0.5)).examples[0].weights is None


def test_weights_change_no_token_and_no_digest():
    plain, weighted = (renderer().render(ChatRecord(turns(1, weight))) for weight in (1, 2))
    assert plain.digests == weighted.digests and plain.examples[0].key == weighted.examples[0].key


def test_truncation_cuts_the_weights_too():
    record = ChatRecord(turns(2, 3))
    [whole] = renderer().render(record).examples
    [cut] = renderer(max_length=len(whole) - 1).render(record).examples
    assert cut.weights.tolist() == [2, 2, 3]


def test_weights_follow_their_turns_through_adaptations():
    reasoned = ChatRecord(turns(2, 3, reasoning="r"))
    assert by_answer(renderer(trl_template("qwen3")).render(reasoned)) == [[{2}], [{3}]]
    parallel = ChatRecord([PARALLEL[0], PARALLEL[1] | {"weight": 2}, *PARALLEL[2:]], [TIDES])
    split = by_answer(renderer(trl_template("gptoss")).render(parallel))
    assert [each for example in split for each in example] == [{2}, {2}, {1}]
    repeated = ChatRecord([QUESTION, *turns(2), ANSWER | {"weight": 2}, *turns(3)], system="s")
    assert by_answer(renderer(trl_template("gemma3")).render(repeated)) == [[{2}, {3}]]


@pytest.mark.parametrize(
    ("record", "weight"),
    [
        (PairRecord(turns(3), weight=2), 6),
        (TextRecord([("qq", False), ("a", True)], weight=2), 2),
        (TokensRecord([([5, 6, 7], [0, 0, 0.25])], weight=2), 0.5),
    ],
)
def test_rows_without_a_template_are_weighted(record, weight):
    assert by_answer(renderer(pairs_are_chats=False).render(record)) == [[{weight}]]


def test_a_pairs_weight_covers_the_end_of_the_prompt_that_is_trained():
    chosen = ChatRecord(turns(1, reasoning="r"), side="chosen")
    pair = PreferenceRecord(chosen, ChatRecord(turns(1), side="rejected"), weight=2)
    tokenizer = tokenizer_for(trl_template("qwen3_5_nothink"))
    row = Renderer(RenderSettings(tokenizer, Template(tokenizer), [], 9000), SourceSettings()).render(pair)
    assert Change.PROMPT_END_TRAINED in row.changes and by_answer(row) == [[{2}], [{2}]]


def test_a_turns_weight_is_refused_where_the_whole_chat_is_trained():
    with pytest.raises(InputError, match="has a weight.*data.train_on"):
        renderer(train_on="all").render(ChatRecord(turns(2)))


@pytest.mark.parametrize("kind", [ChatRecord, PairRecord])
def test_a_prompt_has_no_answer_and_keeps_the_digests_that_stored_runs_have(kind):
    render = renderer(pairs_are_chats=False).render
    row = render(kind([QUESTION], is_prompt=True, row_json="{}", weight=2))
    stored = render(kind([QUESTION, say("assistant", "...")], row_json="{}"))
    [prompt] = row.examples
    expected = f"<|im_start|>user\nq{END}\n<|im_start|>assistant\n" if kind is ChatRecord else "q\n"
    assert (make_tokenizer().decode(prompt.input_ids), prompt.targets) == (expected, 0)
    assert row.digests == stored.digests and np.array_equal(prompt.prompt, stored.examples[0].prompt)
    assert prompt.with_answer([7, 8]).weights.tolist() == [2, 2]


def test_a_tokenized_prompt_needs_no_target():
    [prompt] = renderer().render(TokensRecord([([5, 6], [0, 0])], is_prompt=True)).examples
    assert (prompt.prompt.tolist(), prompt.targets) == ([5, 6], 0)
