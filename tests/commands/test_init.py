import shlex
from dataclasses import replace

import pytest

from looptrain import load_config
from looptrain.cli import main
from looptrain.commands import init
from looptrain.data import source_records
from looptrain.data.prepare import prepare_data
from looptrain.model.base import find_base
from looptrain.runtime.device import choose, detect
from looptrain.training.tuning.footprint import Footprint
from looptrain.training.tuning.machine import Machine
from looptrain.training.tuning.savings import Savings
from tests.data.bench import chat, exchanges
from tests.runs import planned
from tests.tiny import sums, write_jsonl


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_printed_command_trains(tmp_path, tiny_model, capsys):
    data = write_jsonl(tmp_path / "it's my 数据.jsonl", sums(40))
    (tmp_path / "runs/my run").mkdir(parents=True)
    assert main(["init", data.name, "--model", str(tiny_model()), "--out", "my run.toml"]) == 0
    printed = capsys.readouterr()
    assert "Training should take roughly 60 seconds on this" in printed.err
    words = shlex.split(printed.out)
    assert words == ["accelerate", "launch", "-m", "looptrain", "--config", "my run.toml"]
    config = load_config("my run.toml")
    assert (config.data.eval_size, config.data.max_length, config.model.quantization) == (4, "auto", "none")
    assert config.train.learning_rate == "auto"
    assert main([*words[4:], "--train.max_steps=2", "--log.trackers=[]", "--eval.samples=0"]) == 0
    assert (tmp_path / "runs/my run-2/final/adapter_config.json").exists()


def test_it_suggests_scores_that_fit_and_overwrites_nothing(tmp_path, tiny_model, capsys):
    rows = [
        {"prompt": f"Halve {2 * n}.", "completion": f"Half of that number is exactly {n}."} for n in range(30)
    ]
    command = ["init", str(write_jsonl(tmp_path / "halves.jsonl", rows)), "--model", str(tiny_model())]
    assert main(command) == 0
    edited = (tmp_path / "halves.toml").read_text().replace("# scores", "scores")
    (tmp_path / "halves.toml").write_text(edited)
    assert load_config("halves.toml").eval.scores == ["final_number", "stops"]
    assert main(command) == 2
    assert "--out" in capsys.readouterr().err and (tmp_path / "halves.toml").read_text() == edited


def test_short_memory_quantizes_then_refuses_with_a_remedy(tmp_path, tiny_model, monkeypatch, capsys):
    rows = [{"prompt": f"{n}?", "completion": "x" * (10 + n % 2 * 460)} for n in range(12)]
    command = ["init", str(write_jsonl(tmp_path / "long.jsonl", rows)), "--model", str(tiny_model())]

    def fitted(out, free, *flags):
        monkeypatch.setattr("looptrain.training.tuning.machine.free_bytes", lambda _: free)
        if main([*command, "--out", out, *flags]) == 0:
            return load_config(out).model.quantization, load_config(out).data.max_length

    def too_little_for(out):
        """Just under the free bytes with which that config's leanest settings fit."""
        config, free = load_config(out), 0
        longest = max(len(each) for step in planned(config)[0] for each in step)
        for _ in range(20):  # the allowance grows with the memory
            machine = replace(Machine.here(choose(detect()), 1), device_bytes=free)
            footprint = Footprint(config, find_base(config.model), machine)
            free = footprint.needed_bytes(longest, Savings(gradient_checkpointing=True, tiling=True))
        return free - 100

    assert fitted("roomy.toml", 2**40) == ("none", "auto")
    assert fitted("tight.toml", too_little_for("roomy.toml")) == ("nf4", "auto")
    tighter = too_little_for("tight.toml")
    assert fitted("tighter.toml", tighter) is None
    flags = capsys.readouterr().err.partition("long rows out with ")[2].rstrip(".\n").split()
    assert fitted("tighter.toml", tighter, *flags) == ("none", int(flags[1]))
    assert fitted("none.toml", 1) is None and not (tmp_path / "none.toml").exists()
    assert "smaller --model" in capsys.readouterr().err


def test_bad_data_writes_nothing_and_says_how_to_go_on(tmp_path, tiny_model, capsys):
    write_jsonl(tmp_path / "odd.jsonl", [{"left": f"a{n}", "right": "b", "middle": "c"} for n in range(9)])
    for name, remedy in (
        ("odd.jsonl", "--columns prompt=INPUT,completion=ANSWER"),
        ("absent.jsonl", "absent.jsonl"),
    ):
        assert main(["init", name, "--model", str(tiny_model())]) == 2
        assert remedy in capsys.readouterr().err
    assert not list(tmp_path.glob("*.toml"))


@pytest.mark.parametrize(
    ("device", "gigabytes", "size"), [("cpu", 64, "135M"), ("mps", 5, "360M"), ("cuda", 15, "1.7B")]
)
def test_the_default_model_follows_the_machine(device, gigabytes, size):
    assert size in init.default_model(device, gigabytes * 2**30)


def written(name):
    config = load_config(name)
    return config, prepare_data(config, config.model.name, 512)


def test_the_flags_that_it_shows_write_the_config(tmp_path, tiny_model, capsys):
    (tmp_path / "quiz.csv").write_text("INPUT,ANSWER,story\nLoop?,bowline,At sea.\n")
    command = ["init", "quiz.csv", "--model", str(tiny_model())]
    assert main(command) == 2
    flags = capsys.readouterr().err.partition("Name the columns:\n")[2].splitlines()[0]
    assert main([*command, *shlex.split(flags)]) == 0
    assert exchanges(written("quiz.toml")[1]) == [("Loop?", "bowline")]


def test_it_holds_out_whole_prompts_and_keeps_a_length_that_was_set(tmp_path, tiny_model):
    rows = [chat(f"Boat {n}?", f"Pier {k}.") for n in range(30) for k in range(3)]
    write_jsonl(tmp_path / "boats.jsonl", rows)
    assert main(["init", "boats.jsonl", "--model", str(tiny_model()), "--data.max_length", "300"]) == 0
    config, data = written("boats.toml")
    assert config.data.max_length == 300 and len(data.eval) == 9 and not data.report.eval_overlap


def test_it_splits_by_an_id_where_prompts_do_not_keep_a_chat_together(tmp_path, tiny_model):
    turns = [[f"Boat {n} {what}" for what in ("q1", "a1", "q2", "a2")] for n in range(30)]
    rows = [chat(*each[start:], conversation_id=n) for n, each in enumerate(turns) for start in (0, 2)]
    write_jsonl(tmp_path / "boats.jsonl", rows)
    assert main(["init", "boats.jsonl", "--model", str(tiny_model())]) == 0
    config, data = written("boats.toml")
    assert config.data.split_by == "conversation_id" and not data.report.eval_overlap


def test_it_reads_a_sample_and_says_so(tmp_path, tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(source_records, "SAMPLE_ROWS", 50)
    write_jsonl(tmp_path / "many.jsonl", [*sums(200), {"messages": "broken, and never read"}])
    assert main(["init", "many.jsonl", "--model", str(tiny_model())]) == 0
    assert "This comes from a sample: the first 50 rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answer", "reward"),
    [
        ("So she has {} in all, which makes {}.", "final_number"),
        ("SELECT {} FROM t WHERE age > {}", "token_f1"),
    ],
)
def test_code_that_ends_in_a_number_is_not_rewarded_for_the_number(tmp_path, tiny_model, answer, reward):
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"{n}?", "answer": answer.format(n, n)} for n in range(20)])
    assert main(["init", "a.jsonl", "--model", str(tiny_model()), "--method", "grpo"]) == 0
    assert load_config("a.toml").method.rewards == [reward]
