"""Removing the end tokens that a row's text already has, so that exactly one is trained."""

REMOVED_TERMINATOR = "an end token in the text was removed, so that only this model's own is trained"

# Data that was made for another model often ends in that model's token.
ENDS_OF_TEXT = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
ENDS_OF_TURN: tuple[str, ...] = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<end_of_turn>",
    "<turn|>",
    "<|end|>",
)
ENDS_OF_TURN += ("<|return|>", "<|END_OF_TURN_TOKEN|>")


def without_terminators(
    text: str, own: tuple[str, ...], foreign: tuple[str, ...], is_answer: bool = False
) -> str:
    """The text without such tokens at its end.

    After `<s>`, a foreign `</s>` is HTML and stays, unless that `<s>` opens a whole text as its BOS.
    """
    endings, end = (*own, *foreign), len(text)
    if not text.rstrip().endswith(endings):
        return text
    if "</s>" not in own and text.rfind("<s>") >= (0 if is_answer else 1):
        endings = tuple(ending for ending in endings if ending != "</s>")
    while True:
        last = end
        while last and text[last - 1].isspace():
            last -= 1
        if not (found := next((ending for ending in endings if text.endswith(ending, 0, last)), None)):
            return text[:end]
        end = last - len(found)
