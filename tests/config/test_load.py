import subprocess
import sys

import pytest

from looptrain import InputError, load_config
from looptrain.config.load import as_toml, dotted, parse_overrides

LEAST = '[model]\nname = "m"\n[data]\npath = "d.jsonl"\n'


@pytest.fixture
def load(tmp_path):
    def from_text(text="", *words):
        (tmp_path / "x.toml").write_text(text if text.startswith("[model]") else LEAST + text)
        return load_config(tmp_path / "x.toml", parse_overrides(words))

    return from_text


@pytest.mark.oldest
def test_two_keys_are_enough(load):
    assert (load().lora, load().learning_rate, load().train.output_dir) == (None, 2e-5, "runs/x")
    assert (load("[lora]").lora.rank, load("[lora]").learning_rate) == (16, 2e-4)


@pytest.mark.parametrize(
    ("words", "key", "value"),
    [
        (["--train.learning_rate", "1e-4"], "train.learning_rate", 1e-4),
        (["--train.learning_rate=1e-4"], "train.learning_rate", 1e-4),
        (["--train.warmup", ".1"], "train.warmup", 0.1),
        (["--lora.dora=True"], "lora.dora", True),
        (["--lora.targets", "['q_proj', 'v_proj']"], "lora.targets", ["q_proj", "v_proj"]),
        (["--log.trackers=[]"], "log.trackers", []),
        (["--train.output_dir", "2024"], "train.output_dir", "2024"),
        (["--model.revision", "1234567"], "model.revision", "1234567"),
        (["--data.subset", "0625"], "data.subset", "0625"),
        (["--checkpoint.every", "90s"], "checkpoint.every", "90s"),
        (["--data.system", "Be {mood}."], "data.system", "Be {mood}."),
        (["--data.columns.prompt", "Q"], "data.columns", {"prompt": "Q"}),
    ],
)
def test_overrides(load, words, key, value):
    assert dotted(load("", *words))[key] == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[train]\nlearnig_rate = 1",
            "train.learnig_rate is not a setting. Did you mean train.learning_rate?",
        ),
        ("[train]\nmax_length = 9", "Did you mean data.max_length?"),
        ("[trian]\nepochs = 1", "Did you mean train?"),
        ("[train]\nper_device_train_batch_size = 4", "write train.global_batch_size"),
        ("[lora]\nlora_r = 4", "write lora.rank"),
        ("[train]\nbeta = 0.1", "write method.beta"),
        ("[train]\nreward_funcs = []", "write method.rewards"),
        ("[method]\nname = 'dpo'\ngamma = 1.0", "method.gamma belongs to simpo"),
        ("[method]\nbeta = 0.2", "method.beta belongs to dpo"),
        ("streaming = true", "does not stream data"),
        ("[method]\nname = 'ppo'", "dpo, ipo"),
        ("[method]\nname = 'dpo'\nbta = 1", "Did you mean method.beta?"),
        ("[method]\nname = 'distill'", "distill needs method.teacher"),
        ("[method]\nname = 'grpo'\nrewards = ['length']", "name one of final_number"),
        ("[method]\nname = 'grpo'\nrewards = ['stops']\nreward_weights = [1, 2]", "one number for each"),
        ("[method]\nname = 'kto'\n[lora]\ndropout = 0.1", "lora.dropout does not go with the method kto"),
        ("[train]\nneftune = 5", "train.neftune is not a setting. The keys of [train] are: "),
        ("[train]\nepochs = 0", "train.epochs = 0 is not valid: it should be greater than 0"),
        ("[train]\nepochs = true", "train.epochs = True is not valid"),
        ("[train]\nlearning_rate = nan", "train.learning_rate = nan is not valid"),
        ("[train]\nschedule = 'cos'", "'cosine', 'cosine_with_restarts'"),
        ("[train]\nwarmup = 1.5", "a share below 1, or a whole count"),
        ("[checkpoint]\nevery = 'often'", '"10m"'),
        ("[train\n", "line 5"),
        ("[model]\n[data]\npath = 'd'", "model.name is missing"),
        ("[model]\nname = 'm'", "set data.path"),
        (
            "[model]\nname = 'm'\n[[data.sources]]\npath = 'a'\nwieght = 1",
            "Did you mean data.sources.weight?",
        ),
        ("[model]\nname = 'm'\nquantization = 'nf4'\n[data]\npath = 'd'", "add a [lora] table"),
        ("[train]\nsharding = 'fsdp'\noptimizer = 'adafactor'", "adafactor cannot be sharded"),
        ("eval_size = 0\n[eval]\npatience = 2", "need held-out rows"),
    ],
)
@pytest.mark.oldest
def test_a_fault_names_the_file_the_key_and_the_remedy(load, text, message):
    with pytest.raises(InputError) as caught:
        load(text)
    assert "x.toml" in str(caught.value) and message in str(caught.value)


def test_a_yaml_file_gets_a_plain_no(tmp_path):
    (tmp_path / "x.yaml").write_text("base_model: m\nlora_r: 8\n")
    with pytest.raises(InputError, match="x.yaml is YAML.*looptrain init.*--config_file"):
        load_config(tmp_path / "x.yaml")


def test_a_released_second_name_of_a_format_still_loads(load):
    assert load("format = 'dolly'").data.format == "alpaca"


def test_reading_a_config_runs_no_code_of_its_method(load, tmp_path):
    (tmp_path / "mine.py").write_text("raise SystemExit('it ran')")
    config = load(f"[method]\nname = '{tmp_path}/mine.py:focal'\ngamma = 2")
    assert dotted(load(as_toml(config)))["method.gamma"] == 2


def test_the_resolved_config_runs_again_as_it_is(load):
    config = load(
        "[model]\nname = 'm'\n[data]\nsystem = 'Hi'\n"
        "[[data.sources]]\npath = 'a'\n[[data.sources]]\npath = 'b'\nsystem = 'Yo'"
    )
    again = load(as_toml(config))
    assert dotted(again) == dotted(config)
    assert [source.system for source in again.data.all_sources()] == ["Hi", "Yo"]


@pytest.mark.parametrize(
    ("words", "exit_code"), [(["--help"], 0), (["--config", "x.toml", "--train.epocs", "2"], 2)]
)
def test_help_and_config_errors_do_not_import_torch(tmp_path, words, exit_code):
    (tmp_path / "x.toml").write_text(LEAST)
    command = [sys.executable, "-X", "importtime", "-m", "looptrain", *words]
    outcome = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert outcome.returncode == exit_code
    assert "looptrain.cli" in outcome.stderr
    assert not any(word in outcome.stderr for word in ("torch", "transformers", "Traceback"))
