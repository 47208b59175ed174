"""Whatever uses a run's weights gets the base that they were trained on, or stops."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import looptrain
from looptrain.cli import main
from looptrain.config.load import as_tables
from tests.mock_hub import COMMIT, serving
from tests.runs import LORA, curve
from tests.tiny import save_model

QUICK = LORA | {"train.max_steps": 1}
CLIENT = """
import json, sys, looptrain

def do(config=None, run=None):
    if config:
        return looptrain.train(looptrain.build_config(config)).summary["learning"]["base"]["commit"]
    model = looptrain.load(run)
    model.export()
    return [model.predict("Hi", 4), model.evaluate(scores=[], forgetting=False).row_results]

for line in sys.stdin:
    try:
        print(json.dumps(do(**json.loads(line))), flush=True)
    except looptrain.InputError as error:
        print(json.dumps(str(error)), flush=True)
"""


def change_weights(base):
    file = base / "model.safetensors"
    save_file({name: 2 * weight for name, weight in load_file(file).items()}, file, {"format": "pt"})


def starts_from(run):
    return {
        "stage": {"model.name": str(run)},
        "adapter": {"lora.adapter": str(run / "final")},
        "init_from": {"train.init_from": str(run / "checkpoints/step-1")},
    }


def test_a_changed_base_stops_every_use_until_a_copy_is_named(tiny_run, sums_file, tmp_path, capsys):
    base = save_model(tmp_path / "base")
    run = looptrain.train(tiny_run(QUICK, {"model.name": str(base)})).output_dir
    copy = shutil.copytree(base, tmp_path / "copy")
    change_weights(base)
    commands = [
        ["eval", str(run), "--limit=1", "--max-new-tokens=2"],
        ["chat", str(run), "--prompt=Hi", "--max-new-tokens=2"],
        ["chat", str(run / "checkpoints/step-1"), "--prompt=Hi", "--max-new-tokens=2"],
        ["predict", str(run), f"--data={sums_file}", f"--out={tmp_path / 'a.jsonl'}", "--max-new-tokens=2"],
    ]
    for command in commands:
        assert main(command) == 2
        assert "model.safetensors holds other weights" in capsys.readouterr().err
    for name, start in starts_from(run).items():
        with pytest.raises(
            looptrain.InputError, match="holds other weights.*name a copy of it as model.name"
        ):
            looptrain.train(tiny_run(QUICK, {"model.name": str(base)}, start, name=name))

    shutil.rmtree(base)
    assert main(commands[1]) == 2
    assert "If the run's base has moved" in capsys.readouterr().err
    config = run / "config.toml"
    config.write_text(config.read_text().replace(json.dumps(str(base)), json.dumps(str(copy))))
    assert [main(command) for command in commands[1:]] == [0, 0, 0]
    for name, start in starts_from(run).items():
        later = looptrain.train(tiny_run(QUICK, {"model.name": str(copy)}, start, name=name))
        assert curve(later.output_dir, "eval/loss")[0] == pytest.approx(curve(run, "eval/loss")[-1])


def test_a_base_on_the_hub_stays_at_the_commit_that_was_trained_on(tiny_run, tmp_path):
    base, newer = save_model(tmp_path / "base"), "d" * 40

    def files():
        return {file.name: file.read_bytes() for file in base.iterdir()}

    def train(name, *changes):
        return hub.ask(config=as_tables(tiny_run(QUICK, {"model.name": "team/base"}, *changes, name=name)))

    with serving({"team/base": files()}, tmp_path, CLIENT) as hub:
        run = tmp_path / "run"
        assert train("run") == COMMIT
        assert json.loads((run / "final/adapter_config.json").read_text())["revision"] == COMMIT
        before = hub.ask(run=str(run))
        change_weights(base)
        (base / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
        hub.older_files[COMMIT], hub.repositories["team/base"] = hub.repositories["team/base"], files()
        hub.commits["main"] = newer
        assert train("fresh") == newer

        assert isinstance(before, list) and hub.ask(run=str(run)) == before
        elsewhere = {"lora.adapter": str(shutil.copytree(run / "final", tmp_path / "adapter-alone"))}
        for name, start in (starts_from(run) | {"elsewhere": elsewhere}).items():
            assert train(name, start) == COMMIT
        shutil.rmtree(run / "final")
        assert train("run") == COMMIT
        asked_for = train("other", starts_from(run)["adapter"], {"model.revision": newer})
        assert f'model.revision = "{COMMIT}"' in asked_for
