"""What to tell someone who gives the YAML file of Axolotl, LLaMA-Factory or TRL as a config, or as data."""

import os
import re
from collections.abc import Sequence

from looptrain.config.trainer_names import TRAINER_NAMES

_NAMES = TRAINER_NAMES | {
    "base_model": "model.name",
    "datasets": "data.path, or [[data.sources]] for several; the format is detected",
    "dataset": "data.path (the file itself; the format is detected)",
    "adapter": 'a [lora] table; for qlora also model.quantization = "nf4"',
    "finetuning_type": "a [lora] table, or none for a full fine-tune",
    "quantization_bit": "model.quantization",
    "lora_rank": "lora.rank",
    "lora_target": "lora.targets",
    "sequence_len": "data.max_length",
    "cutoff_len": "data.max_length",
    "max_samples": "data.limit",
    "val_set_size": "data.eval_size",
    "val_size": "data.eval_size",
    "micro_batch_size": TRAINER_NAMES["batch_size"],
    "gradient_accumulation_steps": "nothing: multiply it into train.global_batch_size",
    "num_epochs": "train.epochs",
    "lr_scheduler": "train.schedule",
    "sample_packing": "nothing: rows are always packed",
    "packing": "nothing: rows are always packed",
    **dict.fromkeys(("rl", "stage", "pref_loss"), "method.name"),
    **dict.fromkeys(("rl_beta", "pref_beta"), "method.beta"),
    "wandb_project": "log.project",
}
_MAKERS = {"base_model": "Axolotl", "finetuning_type": "LLaMA-Factory", "stage": "LLaMA-Factory"}


def about_yaml(path: str | os.PathLike[str], text: str, own_keys: Sequence[str]) -> str | None:
    """Say what the file is, and what to write for each of its keys. None unless it is YAML."""
    keys = _keys_in(text)
    if not (len(keys) > 2 or os.fspath(path).lower().endswith((".yaml", ".yml"))):
        return None
    if "distributed_type" in keys:
        return f"{path} is Accelerate's YAML. Give it as --config_file, before `-m looptrain`."
    names = {key.partition(".")[2]: key for key in reversed(own_keys)} | _NAMES
    maker = next((f", as {_MAKERS[key]} takes" for key in keys if key in _MAKERS), "")
    lines = [
        f"{path} is a YAML file{maker}, and looptrain reads TOML. "
        "`looptrain init DATA` writes one, where DATA is the file of rows, such as train.jsonl."
    ]
    lines += [f"  for {key}, write {names[key]}" for key in keys if key in names]
    if others := [key for key in keys if key not in names]:
        lines.append(f"No setting is known to match: {', '.join(others)}.")
    return "\n".join(lines)


def about_yaml_as_data(path: str | os.PathLike[str], text: str, own_keys: Sequence[str]) -> str | None:
    """The same for a YAML file that was given as the data, and may hold rows."""
    if any(key in _NAMES or key == "distributed_type" for key in _keys_in(text)):
        return about_yaml(path, text, own_keys)
    return f"{path} is a YAML file, which looptrain does not read. Save its rows as .jsonl or .json."


def _keys_in(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"^(\w+):(?:\s|$)", text, re.MULTILINE)))
