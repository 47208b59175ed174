"""Rows that need something of the template: variables, documents, and repairs that are counted."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.templates import tokenizer_for
from looptrain.data.render import chat as chat_module
from looptrain.data.render.rows import Adaptation, Change
from looptrain.data.render.template import Template
from looptrain.errors import InputError
from tests.data.bench import END, chat, say, targets, texts, trl_template
from tests.tiny import TEMPLATE, make_tokenizer
from tests.tool_rows import PARALLEL, TIDES

NOTICE = {"title": "Notice", "text": "The lock is shut."}
ENDS_IN_A_SPACE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token if m.role == 'assistant' else '\n' }}"
    "{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)
LAST_REASONING_ONLY = TEMPLATE.replace(
    "{{ m.content }}",
    "{{ '<think>' + m.reasoning_content + '</think>' if loop.last and m.reasoning_content }}{{ m.content }}",
)


@pytest.fixture
def on(prepare):
    """Prepare rows with one of TRL's templates and its special tokens."""
    return lambda name, rows, **more: prepare(rows, tokenizer=tokenizer_for(trl_template(name)), **more)


def served_prompt(data, messages, **options):
    return data.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)


def test_a_rows_variables_win_over_the_models(on):
    rows = [chat("Open?", "No.", chat_template_kwargs={"reasoning_effort": "low"}), chat("Shut?", "Yes.")]
    low, high = texts(on("gptoss", rows, model={"template_kwargs": {"reasoning_effort": "high"}}))
    assert "Reasoning: low" in low and "Reasoning: high" in high


@pytest.mark.parametrize("in_row", [True, False])
def test_thinking_that_is_turned_off_is_not_trained_and_stays_off_when_served(on, in_row):
    off = {"enable_thinking": False}
    row = chat("Open?", "No.", **({"chat_template_kwargs": off} if in_row else {}))
    data = on("qwen3_5_think", [row], model={"template_kwargs": {} if in_row else off})
    assert targets(data) == ["No." + END]
    assert served_prompt(data, row["messages"][:1]) + "No." + END == texts(data)[0]


def test_a_variable_that_the_template_does_not_read_is_warned_of(prepare):
    data = prepare([chat("Open?", "No.")], model={"template_kwargs": {"enable_thinkng": False}})
    assert "enable_thinkng" in data.report.warnings[0]


@pytest.mark.parametrize("prints_them", [True, False])
def test_documents_are_context_and_are_served_as_they_were_trained(prepare, prints_them):
    listing = "{% for d in documents or [] %}[{{ d.title }}: {{ d.text }}]{% endfor %}" * prints_them
    row = chat("Open?", "No.", documents=[NOTICE])
    data = prepare([row], template=listing + TEMPLATE)
    assert targets(data) == ["No." + END] and texts(data)[0].count(NOTICE["text"]) == 1
    assert data.report.changed == ({} if prints_them else {Adaptation.DOCUMENTS_LISTED: 1})
    assert served_prompt(data, row["messages"][:1], documents=[NOTICE]) + "No." + END == texts(data)[0]


def test_an_answer_that_only_closes_its_thinking(on):
    data = on("deepseek_r1_distill", [chat("Open?", "It is late.\n</think>\n\nNo.")])
    assert (
        targets(data)[0].startswith("It is late.\n</think>\n\nNo.") and texts(data)[0].count("<think>") == 1
    )
    assert Change.THINKING_OPENED in data.report.changed


def test_one_role_twice_is_joined_only_for_a_template_that_refuses_it(on):
    messages = [say("user", "Hello."), say("user", "Open?"), say("assistant", "No.")]
    data = on("gemma3", [{"messages": messages}])
    assert "Hello.\n\nOpen?" in texts(data)[0] and data.report.changed == {Adaptation.REPEATS_JOINED: 1}
    assert served_prompt(data, messages[:2]) + targets(data)[0] == texts(data)[0]
    assert not on("qwen2_5", [{"messages": messages}]).report.changed


def test_parallel_calls_become_turns_or_the_cause_is_named(on):
    data = on("gptoss", [{"messages": PARALLEL, "tools": [TIDES]}], max_length=9000)
    first, second, last = targets(data)
    assert "<c>" in first and '"days": 3' in second and "They differ." in last
    assert Adaptation.CALLS_SPLIT in data.report.changed
    with pytest.raises(InputError, match="2 tool calls at once, and the template takes one at a time"):
        on("gptoss", [{"messages": PARALLEL[:2], "tools": [TIDES]}])


@pytest.mark.parametrize("ending", ["<|endoftext|>", "</s>", "<|eot_id|>\n<|im_end|>"])
def test_another_models_end_token_is_removed_and_counted(prepare, ending):
    data = prepare([{"prompt": "Open?", "completion": "No." + ending}])
    assert targets(data)[0].split() in (["No." + END], ["No.", END])
    assert data.report.changed == {Change.END_TOKEN_REMOVED: 1}


def merging_a_space_with_a_first_byte():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ġ", "æ"), ("Ġ", "ð")]
    backend = Tokenizer(models.BPE({t: n for n, t in enumerate([*alphabet, *map("".join, merges)])}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return backend


def unigram_with_bytes():
    pieces = [(text, -1.0) for text in ["<unk>", "▁", "▁N", *(f"<0x{byte:02X}>" for byte in range(256))]]
    backend = Tokenizer(models.Unigram(pieces, unk_id=0, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return backend


@pytest.mark.parametrize("backend", [merging_a_space_with_a_first_byte, unigram_with_bytes])
def test_an_answer_that_opens_with_a_split_character_is_trained_once(prepare, backend):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend(), eos_token="</s>", chat_template=ENDS_IN_A_SPACE
    )
    answers = ["東へ進む", "🦑 North.", "North 東."]
    data = prepare([chat("Where?", answer) for answer in answers], tokenizer=tokenizer)
    assert targets(data) == [answer + "</s>" for answer in answers]
    assert texts(data) == [f"user: Where?\nassistant: {answer}</s>" for answer in answers]


def long_chat(exchanges, word, reasons):
    messages = []
    for n in range(exchanges):
        thought = {"reasoning_content": f"Think {n}"} if reasons(n) else {}
        messages += [say("user", f"{word} {n}?"), say("assistant", f"{word} {n}.", **thought)]
    return {"messages": messages}


@pytest.mark.parametrize("reasons", [lambda n: False, lambda n: n % 7 == 3], ids=["plain", "some reasoning"])
@pytest.mark.parametrize(
    "template",
    [
        LAST_REASONING_ONLY,
        TEMPLATE.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}"),
        "qwen3",
        "mistral",
    ],
    ids=["last reasoning only", "numbered turns", "qwen3", "mistral"],
)
def test_a_long_chat_gives_what_rendering_each_turn_from_the_start_gives(
    prepare, monkeypatch, template, reasons
):
    template, results = trl_template(template) if template.isalnum() else template, []
    for length in 40, 10_000:
        monkeypatch.setattr(chat_module, "_LONG_CHAT", length)
        monkeypatch.setenv("LOOPTRAIN_CACHE", str(prepare.folder / f"cache-{length}"))
        data = prepare([long_chat(60, "Boat", reasons)], template=template, max_length=3000)
        results.append((texts(data), targets(data)))
    assert results[0] == results[1]


@pytest.mark.parametrize("word", ["Boat", "船在哪里"])
@pytest.mark.parametrize(("reasons", "max_length"), [(True, 600), (False, 100_000)])
def test_ten_times_the_turns_take_at_most_twelve_times_the_rendering(
    prepare, monkeypatch, word, reasons, max_length
):
    render, rendered = Template.render, []

    def counting(self, chat, *arguments, **options):
        rendered[-1] += len(chat)
        return render(self, chat, *arguments, **options)

    monkeypatch.setattr(Template, "render", counting)
    for exchanges in 50, 500:
        rendered.append(0)
        row = long_chat(exchanges, word, lambda _: reasons)
        prepare([row], tokenizer=make_tokenizer(LAST_REASONING_ONLY), max_length=max_length)
    assert rendered[1] <= 12 * rendered[0]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gptoss"])
def test_a_long_chat_may_open_with_a_greeting(on, name):
    opening = [say("assistant", "Hello.")]
    data = on(
        name, [{"messages": opening + long_chat(25, "Boat", lambda _: False)["messages"]}], max_length=9000
    )
    assert all(f"Boat {n}." in "".join(targets(data)) for n in range(25))


def test_documents_that_a_template_drops_beside_a_system_prompt_are_listed(prepare):
    listing = "{% for d in documents or [] if messages[0].role != 'system' %}{{ d.text }}{% endfor %}"
    data = prepare(
        [chat("Open?", "No.", documents=[NOTICE])], template=listing + TEMPLATE, system="Be brief."
    )
    assert NOTICE["text"] in texts(data)[0] and Adaptation.DOCUMENTS_LISTED in data.report.changed


def test_an_answer_in_html_keeps_its_closing_tag(prepare):
    assert targets(prepare([chat("Strike it out.", "<s>old</s>")])) == ["<s>old</s>" + END]
