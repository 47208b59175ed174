"""Every setting is either fixed or free on a resume."""

from pathlib import Path

import pytest
from pydantic import create_model

from looptrain.config.fields import Free, OnResume
from looptrain.config.load import build_config, dotted, sections
from looptrain.config.schema import TrainConfig, method_config_class
from looptrain.errors import InputError
from looptrain.methods import METHODS
from looptrain.runs import migrations, signature
from looptrain.runs.signature import Signature
from looptrain.training.resume_checks import refuse_changes

# A method that has each key.
OWNERS = {f"method.{key}": name for name in METHODS for key in method_config_class(name).model_fields}
KEYS = [f"{name}.{key}" for name, section in sections().items() for key in section.model_fields]
KEYS = list(dict.fromkeys([*KEYS, *OWNERS]))
# Written out, apart from the schema. A key that is in neither list fails the test below.
FIXED = """
    model.quantization model.double_quant lora.rank lora.alpha lora.dropout lora.targets lora.train_modules
    lora.dora lora.rslora lora.adapter train.epochs train.max_steps train.global_batch_size
    train.learning_rate train.schedule train.warmup train.min_lr_ratio train.cycles train.decay_share
    train.optimizer train.betas train.eps train.weight_decay train.max_grad_norm train.seed train.init_from
    train.router_loss_weight method.name method.beta method.gamma method.desirable_weight
    method.undesirable_weight method.teacher_quantization method.divergence method.on_policy method.group_size
    method.weighting method.temperature method.max_new_tokens method.max_turns
    method.max_result_tokens method.redraws method.mask_truncated
    images.max_tokens images.train_tower images.rows_together
"""
FREE = """
    model.attention model.trust_remote_code train.output_dir train.gradient_accumulation_steps
    train.micro_batch_tokens train.precision train.tf32 train.device train.gradient_checkpointing
    train.packing train.compile train.sharding train.time_limit train.peer_timeout eval. checkpoint. log.
    export. data.workers method.reward train.callbacks images.cache_gb method.tool_timeout
    train.tiling train.offload train.offload_weights judge.
"""
WEIGHTS, TOKENS = "the base model's weights", "the data's tokens"
DECIDES = {
    WEIGHTS: ("model.name", "model.revision", "method.teacher"),
    TOKENS: (
        "data.",
        "model.chat_template",
        "model.template_kwargs",
        "model.added_tokens",
        "method.tools",
        "method.environment",
    ),
}
SETTINGS = dotted(build_config({"model": {"name": "m"}, "lora": {}, "data": {"path": "d"}}))


def refusal(changes, content=None, saved=SETTINGS):
    hashes = {WEIGHTS: "a", TOKENS: "b"}
    method = {"method.name": OWNERS.get(next(iter(changes), ""), "sft")}
    now = {
        "settings": SETTINGS | method | changes,
        "content": hashes | ({content: "other"} if content else {}),
    }
    try:
        refuse_changes(Signature(settings=saved | method, content=hashes), Signature(**now), Path("step-1"))
    except InputError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("key", KEYS)
def test_a_changed_setting_is_refused_by_name_or_allowed(key):
    changed, named = {key: "other"}, f"{key} was "
    if key in FIXED.split():
        assert named in refusal(changed)
    elif key.startswith(tuple(FREE.split())):
        assert not refusal(changed) and all(named not in refusal(changed, content) for content in DECIDES)
    else:
        (content,) = [content for content, keys in DECIDES.items() if key.startswith(keys)]
        assert not refusal(changed) and named in refusal(changed, content)


def test_a_new_setting_is_fixed_unless_it_says_otherwise_and_old_runs_have_its_default(monkeypatch):
    later = create_model("Later", __base__=TrainConfig, fresh=(int, 1), harmless=(Free[int], 1))
    for module in signature, migrations:
        monkeypatch.setattr(module, "sections", lambda: sections() | {"train": later})
    assert not refusal({"train.fresh": 1, "train.harmless": 2})
    assert "train.fresh was 1 and is 2" in refusal({"train.fresh": 2})


def test_a_full_fine_tune_cannot_become_a_default_lora_run():
    full = {key: value for key, value in SETTINGS.items() if not key.startswith("lora.")}
    assert "lora.rank was unset and is 16" in refusal({}, saved=full)


def test_a_methods_key_that_an_earlier_release_lacked_counts_as_its_default():
    stored = Signature(settings={"method.name": "grpo", "method.group_size": 4})
    now = stored.settings | {"method.max_turns": 8, "method.redraws": 2}
    assert stored.changed_settings(now, OnResume.FIXED) == {"method.redraws": (0, 2)}
