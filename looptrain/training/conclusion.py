"""The end of a run: which step is its result, its verdict, what went wrong, and what to run next."""

from itertools import compress, count
from pathlib import Path
from statistics import fmean
from typing import cast

from looptrain.config.fields import OnResume
from looptrain.config.schema import Config
from looptrain.data.report import counted
from looptrain.data.store.overlap import is_overlapping, trained_digests
from looptrain.errors import InputError, cause_of
from looptrain.evaluation.compare import compare
from looptrain.evaluation.forgetting import measure_forgetting, read_base_predictions
from looptrain.evaluation.measurement import Measurement
from looptrain.evaluation.scorer import Scorer
from looptrain.evaluation.verdict import (
    FORM_SCORES,
    STARTED_FROM,
    WORSE,
    add_verdict,
    count_steps_tried,
    directions,
    has_diverged,
)
from looptrain.reporting.comparison import Comparison, Forgetting, before_and_after, comparison_text
from looptrain.reporting.text import format_metric, format_value, label_of
from looptrain.runs.checkpoints.load import checkpoint_path
from looptrain.runs.folder import RunFolder
from looptrain.runs.history import Line, is_conclusive, read_lines
from looptrain.runs.stored import StoredRun
from looptrain.terminal import quoted, say, warn
from looptrain.training.resume_checks import signed_settings
from looptrain.training.run import Run
from looptrain.user_code import is_given_in_python

# A rise from the best eval loss, as a share of it, is overfitting if it is large, or notable and likely.
_NOTABLE, _LARGE, _LIKELY_LEVEL = 0.02, 0.1, 0.05
_LEAST_LOSS = 0.5  # a lower best counts as this, since a loss near zero doubles without harm


def final_step(run: Run, folder: RunFolder) -> int:
    """The step to save as the result: the best with `patience` or after overfitting, and else the last."""
    state = run.state
    if not (state.best_eval and state.last_eval) or state.best_step == state.step:
        return state.step
    if state.best_step == 0 and not (state.evals_since_best or is_conclusive(state.last_eval)):
        return state.step  # no trained step has enough grades to show that the untrained model is better
    is_wanted = run.config.eval.patience or (state.best_step and _has_overfitted(run, folder))
    return int(state.best_eval["step"]) if is_wanted else state.step


def record_verdict(run: Run, folder: RunFolder, step: int) -> None:
    """Compare the loaded weights, which are from `step`, with step 0. Call it on every rank."""
    forgetting = _forgetting(run, folder) if run.config.eval.forgetting and len(run.data.eval) else None
    if not run.processes.is_main:
        return
    config, state, scorer = run.config, run.state, run.evaluator.scorer
    final = state.last_eval if step == state.step else state.best_eval
    if comparison := _compare_steps(run, folder, 0, step):
        drop = run.method.chosen_drop(state.first_eval or {}, final or {})
        tried = count_steps_tried(folder, step, state.step, config.eval.patience)
        notes = _notes(run, folder, step)
        if not (scorer.is_empty or comparison["tuned"]["answers"]["count"]):
            notes.append("Step 0 was answered with other settings. For the scores, run `looptrain eval`.")
        add_verdict(comparison, scorer, config.method.learns_answers, drop, (1, tried), notes)
        if forgetting:
            comparison["forgetting"] = forgetting
    worsening = _worsening(run, folder, final, comparison)
    warnings = list(filter(None, [_skipping(run), worsening]))
    got_worse = bool(worsening and step)
    if comparison:
        warnings += comparison["warnings"]
        got_worse = comparison["verdict"] == WORSE
    if got_worse and not warnings:
        warnings.append("The model got worse on a metric. Read its answers with `looptrain eval`.")
    folder.summary_file.record_verdict(dict(comparison) if comparison else None, warnings, got_worse)


def say_conclusion(config: Config, run: StoredRun) -> None:
    """Print the closing lines. A warning comes last, and replaces the advice on what to run next."""
    summary = run.summary
    skipped = f", of which {summary.skipped_steps} were skipped" if summary.skipped_steps else ""
    ended = "Ended" if summary.warnings else "Finished"
    say(f"{ended} after {counted(summary.step, 'step')}{skipped}. The result is in {run.final}.")
    if summary.comparison:  # the verdict's warnings are printed below, with the run's
        say(f"\n{comparison_text(cast(Comparison, summary.comparison), with_warnings=False)}\n")
    elif summary.last_eval:
        say(f"To learn whether the model got better: looptrain eval {quoted(run.path)}")
    else:
        say(f"No rows were held out. For a verdict: looptrain eval {quoted(run.path)} --data FILE")
    for warning in summary.warnings:
        warn(warning)
    if not summary.warnings:
        own_tools = (
            each.value for each in config.pointers() if each.key in ("method.tools", "method.environment")
        )
        chat = (
            "" if any(map(is_given_in_python, own_tools)) else f", or run: looptrain chat {quoted(run.path)}"
        )
        say(f"Next: open {quoted(run.report)}{chat}")
        say_how_to_train_on(config, run)


def say_how_to_train_on(config: Config, run: StoredRun) -> None:
    summary = run.summary
    if summary.final_step != summary.step:  # more training made it worse
        return
    if command := _command_for_more(config, run, config.train.max_steps or config.train.epochs):
        say(f"To train the result further, in a new run: {command}")


def _command_for_more(config: Config, run: StoredRun, length: float) -> str | None:
    """The command that trains the result for more epochs, or more steps. None where no command can."""
    checkpoint = checkpoint_path(run.checkpoints(config.checkpoint), run.summary.final_step)
    if not checkpoint.is_dir() or any(is_given_in_python(each.value) for each in config.pointers()):
        return None
    names = (Path(f"{run.path}-more{number if number > 1 else ''}") for number in count(1))
    more = next(name for name in names if not name.exists())
    settings = {"config": run.config_file, "train.init_from": checkpoint, "train.output_dir": more}
    settings |= {"checkpoint.dir": checkpoint.parent / more.name} if config.checkpoint.dir else {}
    flags = " ".join(f"--{key} {quoted(path)}" for key, path in settings.items())
    unit = "max_steps" if config.train.max_steps else "epochs"
    is_alone = run.summary.choices["processes"]["value"] == 1
    reminder = "" if is_alone else "  # with the launcher's own flags as before"
    return f"accelerate launch -m looptrain {flags} --train.{unit} {length:.10g}{reminder}"


def refuse_to_lengthen(config: Config, run: StoredRun) -> None:
    """Refuse more epochs in a finished run, whose schedule has ended, with the command that gives them."""
    key = "train.max_steps" if config.train.max_steps else "train.epochs"
    signature, wanted = run.signature, signed_settings(config)
    changed = [
        name
        for rule in OnResume
        if rule is not OnResume.FREE
        for name in signature.changed_settings(wanted, rule)
    ]
    before, now = signature.settings.get(key, 0), config.train.max_steps or config.train.epochs
    is_longer = changed == [key] and before and now > before
    if is_longer and (command := _command_for_more(config, run, now - before)):
        raise InputError(
            f"This run has finished, and cannot continue with different settings: {key} was {before} and is "
            f"{now}. Nothing was deleted. This trains its result for the rest, in a new run:\n{command}"
        )


def _compare_steps(run: Run, folder: RunFolder, first: int, second: int) -> Comparison | None:
    """Compare two evaluations. Returns None if either step's rows are not stored."""
    before, after = (Measurement.read(folder.measurement(step)) for step in (first, second))
    if not (before and after):
        return None
    is_trained = is_overlapping(trained_digests(run.data.train), run.data.eval)
    overlapping = {key[:2] for key in compress(run.data.eval.row_keys(), is_trained)}
    try:
        return compare(before, after, run.method, run.evaluator.scorer, overlapping)
    except Exception as error:  # a failing score must not lose the result, or hide that it is worse
        warn(f"step {second} is compared with step {first} without eval.scores: {cause_of(error)}")
        against_guessing = ["accuracy"] if run.evaluator.scorer.classes else []
        return compare(before, after, run.method, Scorer(against_guessing, run.data), overlapping)


def _has_overfitted(run: Run, folder: RunFolder) -> bool:
    """Whether the last step has a higher eval loss than the best, and no better score to show for it."""
    state, metric = run.state, run.method.best_metric
    comparison = _compare_steps(run, folder, state.best_step or 0, state.step)
    if metric.replaces_loss:  # such a metric is noisy and has no known scale, so only a clear change counts
        return comparison is not None and directions(comparison).get(metric.name, 0) < 0
    if not comparison:
        return has_diverged(*((each or {})["eval/loss"] for each in (state.best_eval, state.last_eval)))
    best, last = before_and_after(comparison, "loss")
    if best is None or last is None:
        return last is None
    rise, found = (last - best) / max(abs(best), _LEAST_LOSS), directions(comparison)
    is_likely = comparison["difference"]["loss"]["p_value"] <= _LIKELY_LEVEL
    has_risen = rise > _LARGE or (rise > _NOTABLE and is_likely)
    # A classifier's loss often rises with its confidence, while its accuracy still improves.
    return has_risen and not any(found[name] > 0 for name in found if name not in FORM_SCORES)


def _notes(run: Run, folder: RunFolder, step: int) -> list[str]:
    config, notes = run.config, []
    if step != run.state.step and not (config.eval.patience and is_conclusive(run.state.last_eval or {})):
        cause = "Many answers got no grade" if config.eval.patience else "The model overfitted"
        notes.append(
            f"{cause} after step {step}, so that step is the result. Every command also "
            f"takes the last step, as in: looptrain chat {quoted(run.checkpoints.path(run.state.step))}"
        )
    if config.starting_point:
        notes.append(STARTED_FROM.format(config.starting_point))
    if run.evaluator.scorer.is_empty and config.method.learns_answers and run.data.prompting.style != "text":
        notes.append(f"No answers were scored. For that, run: looptrain eval {quoted(folder.path)}")
    return notes


def _forgetting(run: Run, folder: RunFolder) -> Forgetting | None:
    processes = run.processes
    if not processes.on_main(folder.general_text.exists):
        warn("forgetting is not measured, since step 0 did not record it. `looptrain eval` measures it.")
    elif processes.is_main or processes.is_sharded:
        try:
            of_base = read_base_predictions(folder.general_text) if processes.is_main else []
            of_base = processes.all_gather(of_base)[0] if processes.is_sharded else of_base
            return measure_forgetting(run.policy.eval(), of_base)
        except Exception as error:  # the model's own attention can need more memory than the tree's
            run.policy.recover_from_exception()
            warn(f"forgetting is not measured: {cause_of(error)}")
    return None


def _skipping(run: Run) -> str | None:
    skipped, steps = run.state.skipped_steps, run.state.step
    if 2 * skipped <= steps:
        return None
    return (
        f"{skipped} of the {steps} steps were skipped, since their loss or gradient was not finite, so most "
        'rows were never learnt. Try train.precision = "bf16" or "fp32", or a lower train.learning_rate.'
    )


def _worsening(run: Run, folder: RunFolder, final: Line | None, comparison: Comparison | None) -> str | None:
    """A warning if the result, whose evaluation is `final`, is worse than the start."""
    metric, remedy = run.method.best_metric, f"Try train.learning_rate = {run.learning_rate / 10:.0e}"
    if run.state.loss_changed or (metric.replaces_loss and not comparison):  # nothing can be compared
        return None
    if not run.state.step:  # only a callback ends a run this early
        return "No step was taken, so the result is the starting model. Check train.callbacks."
    if not (run.state.first_eval and final):
        rise = _rise_in_training_loss(folder)
        return rise and f"The model got worse: the training loss rose {rise}. {remedy}."
    label = label_of(metric)
    if final["step"] == 0:
        return f"No step had a better {label} than the start, so the result is the starting model. {remedy}."
    if comparison:  # it leaves out the rows that appear in training
        start, end = before_and_after(comparison, metric.name)
    else:
        start, end = run.state.first_eval["eval/loss"], final["eval/loss"]
    has_regressed = comparison is not None and directions(comparison).get(metric.name, 0) < 0
    if not has_regressed and (metric.replaces_loss or not has_diverged(start, end)):
        return None
    moved = "fell" if metric.higher_is_better else "rose"
    change = f"from {format_metric(metric, start)} to {format_metric(metric, end)}"
    is_worse = comparison is None or comparison["verdict"] == WORSE
    opening = "The model got worse: the" if is_worse else "The"
    return f"{opening} held-out {label} {moved} {change}. {remedy}, or fewer epochs."


def _rise_in_training_loss(folder: RunFolder) -> str | None:
    """Describe the rise from the first tenth of the steps to the last, if the loss diverged."""
    losses = [line["train/loss"] for line in read_lines(folder.metrics) if line.get("train/loss") is not None]
    if len(losses) < 2:
        return None
    tenth = len(losses) // 10 + 1
    start, end = fmean(losses[:tenth]), fmean(losses[-tenth:])
    # The steps have different rows, so this allows for more than an evaluation does.
    has_risen = has_diverged(start + abs(start) / 2, end)
    return f"from {format_value(start)} to {format_value(end)}" if has_risen else None
