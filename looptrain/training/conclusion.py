"""What a finished run says of itself: its verdict, what went wrong, and what to run next."""

from itertools import count
from pathlib import Path
from statistics import fmean

from looptrain.config.fields import OnResume
from looptrain.config.schema import Config
from looptrain.data.store.overlap import is_overlapping, trained_digests
from looptrain.errors import InputError, cause_of
from looptrain.evaluation.compare import Comparison, compare
from looptrain.evaluation.forgetting import measure_forgetting, read_base_predictions
from looptrain.evaluation.held_out_rows import HeldOutRows
from looptrain.evaluation.measurement import Measurement
from looptrain.evaluation.scorer import Scorer
from looptrain.evaluation.verdict import FORM_SCORES, WORSE, directions, has_diverged, with_verdict
from looptrain.reporting.comparison import comparison_text
from looptrain.reporting.text import format_figure, format_value
from looptrain.runs.checkpoints.load import checkpoint_path
from looptrain.runs.folder import RunFolder
from looptrain.runs.history import evaluated_steps, read_lines
from looptrain.runs.stored import StoredRun
from looptrain.terminal import quoted, say, warn
from looptrain.training.resume_checks import signed_settings
from looptrain.training.run import Run
from looptrain.user_code import is_given_in_python

# A rise from the best held-out loss, as a share of it, is overfitting if it is large, or notable and likely.
_NOTABLE, _LARGE, _LIKELY_LEVEL = 0.02, 0.1, 0.05
_LEAST_LOSS = 0.5  # a lower best counts as this, since a loss near zero doubles without harm


def final_step(run: Run, folder: RunFolder) -> int:
    """The step that should be the result: the best with `patience` or where the run overfitted."""
    state = run.state
    if not (state.best_eval and state.last_eval) or state.best_step == state.step:
        return state.step
    is_wanted = run.config.eval.patience or (state.best_step and _has_overfitted(run, folder))
    return int(state.best_eval["step"]) if is_wanted else state.step


def record_verdict(run: Run, folder: RunFolder, step: int) -> None:
    """Compare the weights of `step`, which the model has now, with those of step 0. A collective."""
    forgetting = _forgetting(run, folder) if run.config.eval.forgetting and len(run.data.eval) else None
    if not run.processes.is_main:
        return
    config, state, scorer = run.config, run.state, run.evaluator.scorer
    if comparison := _compare_steps(run, folder, 0, step):
        notes, is_unscored = [], scorer.is_empty and config.method.is_supervised
        if step != state.step and not config.eval.patience:
            notes.append(
                f"The model overfitted after step {step}, so that step is the result. Every command also "
                f"takes the last step, as in: looptrain chat {quoted(run.checkpoints.path(state.step))}"
            )
        if start := config.starting_point:
            notes.append(f"Here the base is what this run started from: {start}")
        if is_unscored and run.data.prompting.style != "text":
            notes.append(f"No answers were scored. For that, run: looptrain eval {quoted(folder.path)}")
        final = state.last_eval if step == state.step else state.best_eval
        if (drop := run.method.chosen_drop(state.first_eval or {}, final or {})) is not None:
            comparison["chosen_drop"] = drop
        was_picked = step != state.step or config.eval.patience
        tried = max(evaluated_steps(folder.metrics), 1) if was_picked else 1
        comparison = with_verdict(comparison, notes, (1, tried), is_unscored and bool(scorer.classes))
        comparison |= {"forgetting": forgetting} if forgetting else {}
    rise = _rise_in_loss(run, folder, step, comparison)
    warnings = [*_skipping(run), *rise]
    warnings += comparison["warnings"] if comparison else []
    if comparison and comparison["verdict"] == WORSE and not warnings:
        warnings.append("The model got worse on a score. Read its answers with `looptrain eval`.")
    got_worse = comparison["verdict"] == WORSE if comparison else bool(rise and step)
    folder.summary_file.record_verdict(comparison, warnings, got_worse)


def say_conclusion(config: Config, folder: StoredRun) -> None:
    """The closing lines. A warning comes last, and takes the place of the advice to go on."""
    summary = folder.summary
    skipped = f", of which {summary.skipped_steps} were skipped" if summary.skipped_steps else ""
    ended = "Ended" if summary.warnings else "Finished"
    say(f"{ended} after {summary.step} steps{skipped}. The result is in {folder.final}.")
    if summary.comparison:
        say(f"\n{comparison_text(summary.comparison | {'warnings': []})}\n")  # they follow, with the run's
    elif summary.last_eval:
        say(f"To learn whether the model got better: looptrain eval {quoted(folder.path)}")
    else:
        say(f"No rows were held out. For a verdict: looptrain eval {quoted(folder.path)} --data FILE")
    for warning in summary.warnings:
        warn(warning)
    if not summary.warnings:
        say(f"Next: open {quoted(folder.report)}, or run: looptrain chat {quoted(folder.path)}")
        say_how_to_train_on(config, folder)


def say_how_to_train_on(config: Config, folder: StoredRun) -> None:
    summary = folder.summary
    if summary.final_step != summary.step:  # more training made it worse
        return
    if command := command_for_more(config, folder, config.train.max_steps or config.train.epochs):
        say(f"To train it for as long again, in a new run: {command}")


def command_for_more(config: Config, folder: StoredRun, length: float) -> str | None:
    """The command that trains the result for more epochs, or more steps. None where no command can."""
    checkpoint = checkpoint_path(folder.checkpoints(config.checkpoint), folder.summary.final_step)
    if not checkpoint.is_dir() or any(is_given_in_python(each.value) for each in config.pointers()):
        return None
    names = (Path(f"{folder.path}-more{number if number > 1 else ''}") for number in count(1))
    more = next(name for name in names if not name.exists())
    settings = {"config": folder.config_file, "train.init_from": checkpoint, "train.output_dir": more}
    settings |= {"checkpoint.dir": checkpoint.parent / more.name} if config.checkpoint.dir else {}
    flags = " ".join(f"--{key} {quoted(path)}" for key, path in settings.items())
    unit = "max_steps" if config.train.max_steps else "epochs"
    is_alone = folder.summary.choices["processes"]["value"] == 1
    reminder = "" if is_alone else "  # with the launcher's own flags as before"
    return f"accelerate launch -m looptrain {flags} --train.{unit} {length:.10g}{reminder}"


def refuse_to_lengthen(config: Config, folder: StoredRun) -> None:
    """Refuse more epochs in a finished run, whose schedule has ended, with the command that gives them."""
    key = "train.max_steps" if config.train.max_steps else "train.epochs"
    signature, wanted = folder.signature, signed_settings(config)
    changed = [
        name
        for rule in OnResume
        if rule is not OnResume.FREE
        for name in signature.changed_settings(wanted, rule)
    ]
    before, now = signature.settings.get(key, 0), config.train.max_steps or config.train.epochs
    is_longer = changed == [key] and before and now > before
    if is_longer and (command := command_for_more(config, folder, now - before)):
        raise InputError(
            f"This run has finished, and cannot continue with different settings: {key} was {before} and is "
            f"{now}. Nothing was deleted. This trains its result for the rest, in a new run:\n{command}"
        )


def _compare_steps(run: Run, folder: RunFolder, first: int, second: int) -> Comparison | None:
    """None where either step's rows are not stored."""
    before, after = (Measurement.read(folder.measurement(step)) for step in (first, second))
    if not (before and after):
        return None
    rows = HeldOutRows.of(run.data, is_overlapping(trained_digests(run.data.train), run.data.eval))
    try:
        return compare(before, after, run.evaluator.scorer, rows)
    except Exception as error:  # a score of the user's must neither cost the result nor hide a worse one
        warn(f"step {second} is compared with step {first} without eval.scores: {cause_of(error)}")
        against_guessing = ["accuracy"] if run.evaluator.scorer.classes else []
        return compare(before, after, Scorer(against_guessing, run.data), rows)


def _has_overfitted(run: Run, folder: RunFolder) -> bool:
    """Whether the last step has a higher held-out loss than the best, and no better score to show for it."""
    comparison = _compare_steps(run, folder, run.state.best_step or 0, run.state.step)
    if not comparison:
        best, last = ((each or {})["eval/loss"] for each in (run.state.best_eval, run.state.last_eval))
        return not run.method.best_metric.replaces_loss and has_diverged(best, last)
    found, change = directions(comparison), comparison["difference"]["loss"]
    if run.method.best_metric.replaces_loss:  # it is noisy, and its size says nothing
        return found.get(run.method.best_metric.name, 0) < 0
    best, last = (comparison[side]["loss"] for side in ("base", "tuned"))
    if best is None or last is None:
        return last is None
    rise = (last - best) / max(best, _LEAST_LOSS)
    has_risen = rise > _LARGE or (rise > _NOTABLE and change["p_value"] <= _LIKELY_LEVEL)
    # A classifier's loss often rises with its confidence, while its accuracy still improves.
    return bool(has_risen and not any(found[name] > 0 for name in found if name not in FORM_SCORES))


def _forgetting(run: Run, folder: RunFolder) -> dict[str, object] | None:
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


def _skipping(run: Run) -> list[str]:
    skipped, steps = run.state.skipped_steps, run.state.step
    if 2 * skipped <= steps:
        return []
    return [
        f"{skipped} of the {steps} steps were skipped, since their loss or gradient was not finite, so most "
        f'rows were never learnt. Try train.precision = "bf16" or "fp32", or a lower train.learning_rate.'
    ]


def _rise_in_loss(run: Run, folder: RunFolder, step: int, comparison: Comparison | None) -> list[str]:
    """A warning if the result is worse than the start."""
    state, lower = run.state, f"Try train.learning_rate = {run.learning_rate / 10:.0e}"
    # A reward is stored as a negative loss, whose size says nothing of divergence.
    is_reward = run.method.best_metric.replaces_loss
    measure = "reward" if is_reward else "loss"
    if is_reward and not comparison:  # the rewards have changed on the way, or no rows are held out
        return []
    if not (state.first_eval and state.last_eval and state.best_eval):
        losses = [
            line["train/loss"] for line in read_lines(folder.metrics) if line.get("train/loss") is not None
        ]
        tenth = len(losses) // 10 + 1
        if len(losses) < 2 or not has_diverged(1.5 * fmean(losses[:tenth]), end := fmean(losses[-tenth:])):
            return []
        rise = f"from {format_value(fmean(losses[:tenth]))} to {format_value(end)}"
        return [f"The model got worse: the training loss rose {rise}. {lower}."]
    if step == 0:
        return [
            f"No step had a better {measure} than the start, so the result is the starting model. {lower}."
        ]
    final = state.last_eval if step == state.step else state.best_eval
    start, end = state.first_eval["eval/loss"], final["eval/loss"]
    got_worse = has_diverged(start, end)
    if comparison:  # it leaves out the rows that appear in training
        start, end = (comparison[side]["scores"][measure]["value"] for side in ("base", "tuned"))
        has_grown = not is_reward and has_diverged(start, end)
        got_worse = has_grown or directions(comparison).get(measure, 0) < 0
    if not got_worse:
        return []
    change = f"from {format_figure(measure, start)} to {format_figure(measure, end)}"
    moved = "fell" if is_reward else "rose"
    return [f"The model got worse: the held-out {measure} {moved} {change}. {lower}, or fewer epochs."]
