"""`data.prompt` reaches every way of using the result, exactly once."""

import io

import pytest
from transformers import AutoTokenizer

import looptrain
from looptrain.cli import main
from looptrain.data.prepare import prepare_data
from looptrain.export.gguf.llama_cpp import serving
from looptrain.export.programs import request
from looptrain.inference.prompter import conversation
from looptrain.rollouts.sampler import Sampler
from tests.export.runs import checks_of, needs, needs_gguf
from tests.export.test_ollama import ask
from tests.runs import LORA, settings, summary
from tests.tiny import make_tokenizer, write_jsonl

# What would be code in Jinja, in Go or in a Modelfile, and a column with an unusual name that is there twice.
OPENING = 'Sort {{ 7*7 }} {% if x %} {#- é -#} {{ .System }} """ \\n \'```\'\t{"a": 1}\n'
FORM = OPENING + "Note: {Note (1)}\nAgain -%} {Note (1)}\nKind:"
ROWS = [{"Note (1)": f"note {n}", "shop": f"s{n}", "kind": f"k{n}"} for n in range(9)]
TURNS = ["a {{ b }}", "k1", "c"]
QUICK = LORA | {"train.max_steps": 1, "data.completion": "{kind}"}


def filled(text):
    return FORM.replace("{Note (1)}", text)


def by_template(tokenizer, turns):
    return tokenizer.apply_chat_template(
        conversation(turns, None), add_generation_prompt=True, tokenize=False
    )


def expected(turns):
    return by_template(make_tokenizer(), [each if n % 2 else filled(each) for n, each in enumerate(turns)])


@pytest.fixture(scope="module")
def train(tmp_path_factory, tiny_model):
    root = tmp_path_factory.mktemp("forms")
    rows = write_jsonl(root / "notes.jsonl", ROWS)
    return lambda name, changes: looptrain.train(settings(tiny_model(), rows, root / name, QUICK, changes))


@pytest.fixture(scope="module")
def run(train):
    return train("notes", {"data.prompt": FORM}).output_dir


@pytest.fixture
def asked(monkeypatch):
    """The prompts that reach the model, which answers each with "k1"."""
    seen, tokenizer, real = [], make_tokenizer(), Sampler.answer

    def answer(sampler, prompts, *others, **options):
        if not prompts or not tokenizer.decode(prompts[0]).startswith(
            "<|im_start|>user"
        ):  # the sampler's probe
            return real(sampler, prompts, *others, **options)
        seen.extend(map(tokenizer.decode, prompts))
        return [tokenizer.encode("k1<|im_end|>") for _ in prompts]

    monkeypatch.setattr(Sampler, "answer", answer)
    return seen


def test_the_saved_template_builds_the_trained_prompt(run):
    model = looptrain.load(run)
    for folder in run / "final", model.export():
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert by_template(tokenizer, TURNS) == expected(TURNS)
    data = prepare_data(config := looptrain.load_config(run / "config.toml"), config.model.name, 512)
    trained = {tokenizer.decode(data.train.examples(row)[0].input_ids) for row in range(len(data.train))}
    assert trained < {expected([row["Note (1)"]]) + row["kind"] + "<|im_end|>" for row in ROWS}
    card = (run / "final/README.md").read_text(encoding="utf-8")
    assert "````text\nSort {{ 7*7 }}" in card and "send the value alone" in card


def test_chat_and_predict_apply_it_once(run, asked, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{TURNS[0]}\n{TURNS[2]}\n"))
    assert main(["chat", str(run), "--max-new-tokens=4"]) == 0
    assert main(["chat", str(run), "--prompt=c"]) == 0
    model = looptrain.load(run)
    for prompts in "c", [{"Note (1)": "c"}], conversation(TURNS, None):
        model.predict(prompts)
    assert asked == [expected(turns) for turns in (TURNS[:1], TURNS, ["c"], ["c"], ["c"], TURNS)]
    assert main(["chat", str(run), "--prompt=c", "--whole-prompt"]) == 0
    assert asked[-1] == by_template(make_tokenizer(), ["c"])


def test_a_later_stage_saves_the_form_of_its_own_rows(run, train):
    merged = {"model.name": str(looptrain.load(run).export())}
    same = train("same", merged | {"data.prompt": FORM})
    assert same.summary["learning"]["content"]["the data's tokens"] == tokens_of(run)
    assert by_template(AutoTokenizer.from_pretrained(same.final), TURNS) == expected(TURNS)
    bare = train("bare", merged | {"data.prompt": "{shop}"})
    assert AutoTokenizer.from_pretrained(bare.final).chat_template == make_tokenizer().chat_template


def tokens_of(run):
    return summary(run)["learning"]["content"]["the data's tokens"]


def test_a_form_of_two_columns_stops_a_bare_message(train, asked, capsys):
    form = "{shop} says {Note (1)}"
    run = train("two", {"data.prompt": form}).output_dir
    asked.clear()  # of the run's own evaluations
    assert main(["chat", str(run), "--prompt=c"]) == 2
    assert form in (printed := capsys.readouterr().err) and "--whole-prompt" in printed
    with pytest.raises(looptrain.InputError, match="Give rows"):
        looptrain.load(run).predict("c")
    assert main(["chat", str(run), "--prompt=s says c", "--whole-prompt"]) == 0
    assert asked == [by_template(make_tokenizer(), ["s says c"])]
    assert f"```text\n{form}\n```\n\nWrite each prompt" in (run / "final/README.md").read_text()


@needs_gguf
@needs("llama-server")
def test_llama_cpp_builds_it(run):
    with serving(looptrain.load(run).export("gguf") / "model.gguf", 512) as url:
        built = request(f"{url}/apply-template", {"messages": conversation(TURNS, None)})["prompt"]
    assert built == expected(TURNS)


@needs_gguf
def test_ollama_builds_it_with_and_without_a_chat_template(run, train, ollama):
    assert "6 test chats and 5 held-out rows" in checks_of(looptrain.load(run).export("ollama"))
    assert ask(ollama, "notes", conversation(TURNS, None))[0] == expected(TURNS)
    plain = train("joined", {"data.prompt": FORM, "model.chat_template": "none"})
    looptrain.load(plain.output_dir).export("ollama")
    assert ask(ollama, "joined", conversation(["c"], None))[0] == filled("c") + "\n"
