"""No row is cut unless a setting asks for it."""

import pytest

from looptrain.data.prepare import prepare_data
from looptrain.errors import InputError
from tests.data.bench import END, chat, examples, targets, texts, word_tokenizer

LONG = "tide " * 600 + "The result is 7."  # a byte is a token
ROWS = [chat("Short?", "Yes."), chat("Long?", LONG)]


def on_a_model_of(positions, prepare, *arguments, **settings):
    prepare(*arguments, **settings)
    return prepare_data(prepare.config, prepare.config.model.name, positions)


def test_auto_fits_the_longest_row(prepare):
    data = on_a_model_of(4096, prepare, ROWS)
    assert targets(data)[1] == LONG + END and not data.report.warnings
    assert data.max_length == data.report.lengths["max"] > 3000


def test_a_row_beyond_the_model_stops_the_run_and_the_remedies_work(prepare):
    with pytest.raises(InputError, match=r'line 2: it has 3,0\d\d tokens.*at most 2,500.*too_long = "drop"'):
        on_a_model_of(2500, prepare, ROWS)
    assert targets(on_a_model_of(2500, prepare, ROWS, too_long="drop")) == ["Yes." + END]
    cut = on_a_model_of(2500, prepare, ROWS, too_long="truncate")
    assert cut.report.truncated == 1 and cut.train.example_lengths.max() == 2500


def test_a_length_that_was_set_cuts_and_is_never_advised_past_the_model(prepare):
    within, beyond = (on_a_model_of(limit, prepare, ROWS, max_length=100) for limit in (4096, 2500))
    assert within.report.truncated == 1 and "would keep all rows whole" in within.report.warnings[-1]
    assert beyond.report.warnings[-1].startswith("The model takes 2,500 tokens")


def test_a_text_file_stays_in_blocks(prepare):
    data = on_a_model_of(100_000, prepare, prepare.file("book.txt", LONG * 2))
    assert data.train.example_lengths[0] == data.max_length == 2048


def test_a_text_row_beyond_the_model_is_trained_whole_in_blocks(prepare):
    data = on_a_model_of(2500, prepare, [{"text": LONG}])
    assert "".join(texts(data)) == LONG + END and len(data.train) == 1 and len(examples(data.train)) == 2


def test_each_block_of_a_text_row_opens_with_bos(prepare):
    data = on_a_model_of(10, prepare, [{"text": "the red sky is blue " * 5}], tokenizer=word_tokenizer())
    blocks = examples(data.train)
    assert len(blocks) > 1 and all(block.input_ids[0] == 0 and len(block) <= 10 for block in blocks)
    learnt = [token for block in blocks for token in block.input_ids[block.is_target].tolist()]
    assert data.tokenizer.decode(learnt) == "the red sky is blue " * 5 + "</s>"
