"""A plain text file, read in pieces."""

import re
from collections.abc import Iterator

from looptrain.data.read.decoding import TextFile
from looptrain.data.read.row import Passage, Row

PASSAGE_CHARACTERS = 1 << 18
# Tokenizers split between words anyway, so cutting the text there does not change its tokens.
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)


def text_rows(file: TextFile) -> Iterator[Row]:
    """Yield the file as passages that end between two words."""
    with file.open() as stream:
        previous_character, line, text = "", 1, stream.read(PASSAGE_CHARACTERS)
        while text:
            more = stream.read(PASSAGE_CHARACTERS)
            cut = words.end() if more and (words := _UP_TO_LAST_WORD.match(text)) else len(text)
            # If the passage has an invalid byte, the error should name the line of that byte.
            invalid = re.search("[\ud800-\udfff]", text[:cut])
            line_to_name = line + text.count("\n", 0, invalid.start() if invalid else 0)
            yield Row(f"{file.path}, line {line_to_name}", Passage(previous_character, text[:cut], not more))
            line += text.count("\n", 0, cut)
            previous_character, text = text[cut - 1], text[cut:] + more
