"""The config.json of a whole model is its base's own file, with only what training changed."""

import json

from transformers import AutoTokenizer

import looptrain
from looptrain.model.stored.write import save_tokenizer
from tests.runs import LORA
from tests.tiny import make_tokenizer, save_model

QUICK = {"train.max_steps": 1}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_keys_that_transformers_4_reads_survive_merges_and_stages(tiny_run, tmp_path):
    base = save_model(tmp_path / "base", vocab_size=259)
    own = {key: value for key, value in config_of(base).items() if key not in ("rope_parameters", "dtype")}
    own |= {"rope_theta": 250000, "rope_scaling": {"type": "linear", "factor": 2.0}, "my_note": "é"}
    own |= {"torch_dtype": "bfloat16", "transformers_version": "4.44.0"}
    (base / "config.json").write_text(json.dumps(own))

    full = looptrain.train(tiny_run(QUICK, {"model.name": str(base)}, name="full"))
    assert config_of(full.final) == own | {"torch_dtype": "float32"}
    assert config_of(looptrain.load(full.output_dir).export()) == own | {"torch_dtype": "float16"}
    grown = {"model.name": str(full.output_dir), "model.added_tokens": ["<new>"]}
    stage = looptrain.train(tiny_run(QUICK, LORA, grown))
    merged = looptrain.load(stage.output_dir).export()
    assert config_of(merged) == own | {"torch_dtype": "float16", "vocab_size": 260}


def test_the_tokenizer_is_saved_under_names_that_both_versions_read(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>"]})
    save_tokenizer(tokenizer, tmp_path)
    saved = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert saved["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in saved
    reloaded = AutoTokenizer.from_pretrained(tmp_path)
    assert type(reloaded) is type(tokenizer) and reloaded.all_special_tokens == tokenizer.all_special_tokens


def test_a_result_that_holds_only_the_newer_keys_gets_the_older_ones_back(tiny_run, tiny_model):
    rope = {"rope_type": "linear", "factor": 2.0}
    base = tiny_model(rope_parameters=rope | {"rope_theta": 250000.0})
    full = looptrain.train(tiny_run(QUICK, {"model.name": str(base)}))
    assert config_of(full.final) == config_of(base)
    merged = config_of(looptrain.load(full.output_dir).export())
    assert (merged["rope_theta"], merged["rope_scaling"]) == (250000.0, rope)
