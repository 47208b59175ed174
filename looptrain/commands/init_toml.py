"""The commented config that `init` writes."""

import math
from typing import Any

from looptrain.batching.plan import Plan
from looptrain.commands.init_settings import CLASS_SCORES, in_all, share_read, suggested_scores
from looptrain.config.load import as_tables, toml_value
from looptrain.config.schema import Config, MethodConfig
from looptrain.data.prepare import PreparedData
from looptrain.reporting.preflight import gigabytes

_COMMENTS = {
    "split_by": "rows that share this are all trained on, or all held out",
    "rewards": "built-in ones, or yours as file.py:function",
    "group_size": "answers that are sampled for each prompt",
    "on_policy": "the share of rows that the student answers itself",
}


def as_commented_toml(config: Config, model: str, data: PreparedData, memory: dict[str, Any]) -> str:
    report, train, steps = data.report, config.train, in_all(Plan(data, config.train).total_steps, data)
    about = {1.0: "", None: "over "}.get(share_read(data), "about ")
    given = config.data.model_dump(exclude_unset=True, exclude={"path", "max_length", "eval_size"})
    needs = f"needs about {gigabytes(memory['needed_bytes'])} of {gigabytes(memory['available_bytes'])}"
    lengths = f"the median row has {report.lengths['median']:,} tokens, the longest {report.lengths['max']:,}"
    lines = [
        "[model]",
        _line("name", model, "a Hub id, a folder, a finished run, a .gguf file or ollama:NAME"),
        _line("quantization", config.model.quantization, f"{needs} on {memory['device']}"),
        "\n[lora]  # remove this table for a full fine-tune",
        _line("rank", 16, "higher learns more, and makes a larger adapter"),
        *_method_lines(config),
        "\n[data]",
        _line(
            "path",
            config.data.path,
            f"{about}{in_all(report.rows, data):,} rows, read as {report.sources[0]['format']}",
        ),
        *(_line(key, value, _COMMENTS.get(key)) for key, value in given.items()),
        _line("max_length", config.data.max_length, lengths),
        _line("eval_size", config.data.eval_size, "rows that are held out"),
        "\n[train]",
        _line("output_dir", train.output_dir, "the same command continues a run that was stopped"),
        _line(
            "epochs",
            train.epochs,
            f"{about}{steps:,} steps in all; an epoch has {about}{in_all(report.tokens, data):,} tokens",
        ),
        _line("global_batch_size", train.global_batch_size, "rows in a step, on any hardware"),
        _line(
            "learning_rate", "auto", f"from the model's width; or a number, such as {config.learning_rate:g}"
        ),
    ]
    if report.eval_rows:
        lines += ["\n[eval]", _line("every", max(math.ceil(steps / 4), 10), "steps")]
        lines.append(_line("forgetting", True, "also measure the change on general text"))
        if data.prompting.style != "text" and config.method.is_supervised:
            scores = suggested_scores(data)
            if scores == CLASS_SCORES:  # their answers are short, so they cost little
                lines.append(_line("scores", scores, "the answers are classes"))
            else:
                lines.append(
                    f"# {_line('scores', scores, 'slower: each evaluation answers the held-out rows')}"
                )
    lines += ["\n[log]", 'trackers = ["wandb"]  # offline until you log in; [] for none']
    return "\n".join(lines) + "\n"


def _method_lines(config: Config) -> list[str]:
    table = as_tables(config)["method"]
    if table == MethodConfig().model_dump():
        return []
    return ["\n[method]", *(_line(key, value, _COMMENTS.get(key)) for key, value in table.items())]


def _line(key: str, value: Any, comment: str | None) -> str:
    return f"{key} = {toml_value(value)}" + (f"  # {comment}" if comment else "")
