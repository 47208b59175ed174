"""What a finished run says of itself: its verdict, what went wrong, and what to run next."""

from itertools import count
from pathlib import Path
from statistics import fmean

from looptrain.checkpoint.load import checkpoint_path
from looptrain.checkpoint.signature import RATE_SEARCH, with_chosen_rate
from looptrain.config.load import dotted
from looptrain.config.on_resume import changed_settings
from looptrain.config.schema import Config, OnResume
from looptrain.errors import InputError, cause_of
from looptrain.evaluation.compare import Comparison, compare, loss_change
from looptrain.evaluation.forgetting import measure_forgetting, read_base_predictions
from looptrain.evaluation.measurement import Measurement
from looptrain.evaluation.verdict import CHOSEN_ON_THESE_ROWS, WORSE, direction, has_diverged, with_verdict
from looptrain.methods.grpo import REWARD
from looptrain.reporting.comparison import comparison_text
from looptrain.reporting.history import read_lines
from looptrain.reporting.text import format_value
from looptrain.runtime.run_folder import RunFolder
from looptrain.terminal import quoted, say, warn
from looptrain.training.run import Run
from looptrain.user_code import is_given_in_python

_NOTABLE = 0.02  # a smaller rise from the best held-out loss, as a share of it, is worth no warning


def record_verdict(run: Run, folder: RunFolder, step: int) -> None:
    """Compare the weights of `step`, which the model has now, with those of step 0. A collective."""
    forgetting = _forgetting(run, folder) if run.config.eval.forgetting and len(run.data.eval) else None
    if not run.processes.is_main:
        return
    first, final = (Measurement.read(folder.measurement(each)) for each in (0, step))
    comparison: Comparison | None = None
    if first and final:
        notes = [CHOSEN_ON_THESE_ROWS] * (step != run.state.step)
        if start := run.config.starting_point:
            notes.append(f"Here the base is what this run started from: {start}")
        if (
            run.evaluator.scorer.is_empty
            and run.config.method.name == "sft"
            and run.data.prompting.style != "text"
        ):
            notes.append(f"No answers were scored. For that, run: looptrain eval {quoted(folder.path)}")
        try:
            comparison = with_verdict(compare(first, final, run.evaluator.scorer), notes)
            comparison |= {"forgetting": forgetting} if forgetting else {}
        except Exception as error:  # a score of the user's must not cost the result
            warn(f"no verdict could be given: {cause_of(error)}")
    warnings = [*_skipping(run), *_rise_in_loss(run, folder, step, final, comparison)]
    if comparison and comparison["verdict"] == WORSE and not warnings:
        warnings.append("The model got worse on a score. Read its answers with `looptrain eval`.")
    folder.summary.record_verdict(comparison, warnings + (comparison["warnings"] if comparison else []))


def say_conclusion(config: Config, folder: RunFolder) -> None:
    """The closing lines. A warning comes last, and takes the place of the advice to go on."""
    summary = folder.read_summary()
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


def say_how_to_train_on(config: Config, folder: RunFolder) -> None:
    if command := command_for_more(config, folder, config.train.max_steps or config.train.epochs):
        say(f"To train it for as long again, in a new run: {command}")


def command_for_more(config: Config, folder: RunFolder, length: float) -> str | None:
    """The command that trains the result for more epochs, or more steps. None where no command can."""
    functions = [
        *config.eval.scores,
        *(config.method.rewards or ()),
        *(each.transform or "" for each in config.data.all_sources()),
    ]
    checkpoint = checkpoint_path(folder.checkpoints(config.checkpoint), folder.read_summary().final_step)
    if not checkpoint.is_dir() or any(map(is_given_in_python, functions)):
        return None
    names = (Path(f"{folder.path}-more{number if number > 1 else ''}") for number in count(1))
    more = next(name for name in names if not name.exists())
    settings = {"config": folder.config, "train.init_from": checkpoint, "train.output_dir": more}
    settings |= {"checkpoint.dir": checkpoint.parent / more.name} if config.checkpoint.dir else {}
    flags = " ".join(f"--{key} {quoted(path)}" for key, path in settings.items())
    unit = "max_steps" if config.train.max_steps else "epochs"
    is_alone = folder.read_summary().choices["processes"]["value"] == 1
    reminder = "" if is_alone else "  # with the launcher's own flags as before"
    return f"accelerate launch -m looptrain {flags} --train.{unit} {length:.10g}{reminder}"


def refuse_to_lengthen(config: Config, folder: RunFolder) -> None:
    """Refuse more epochs in a finished run, whose schedule has ended, with the command that gives them."""
    key = "train.max_steps" if config.train.max_steps else "train.epochs"
    learning = folder.read_summary().learning
    wanted = with_chosen_rate({"settings": dotted(config)}, learning.get(RATE_SEARCH))["settings"]
    changed = [
        name
        for rule in OnResume
        if rule is not OnResume.FREE
        for name in changed_settings(learning["settings"], wanted, rule)
    ]
    before, now = learning["settings"].get(key), wanted[key]
    is_longer = changed == [key] and before and now > before
    if is_longer and (command := command_for_more(config, folder, now - before)):
        raise InputError(
            f"This run has finished, and cannot continue with different settings: {key} was {before} and is "
            f"{now}. Nothing was deleted. This trains its result for the rest, in a new run:\n{command}"
        )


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


def _rise_in_loss(
    run: Run, folder: RunFolder, step: int, final: Measurement | None, comparison: Comparison | None
) -> list[str]:
    """A warning if the result is worse than the start, or than the best checkpoint."""
    state, lower = run.state, f"Try train.learning_rate = {run.learning_rate / 10:.0e}"
    # A reward is stored as a negative loss, whose size says nothing of divergence.
    is_reward = run.method.figure == REWARD
    measure, sign, best_is = ("reward", -1, "highest") if is_reward else ("loss", 1, "lowest")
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
    start, best, end = (each["eval/loss"] for each in (state.first_eval, state.best_eval, state.last_eval))
    checkpoint = checkpoint_path(run.checkpoints.folder, state.best_step)
    of_best = f"No checkpoint had a better {measure} than the start"

    def shown(loss: float | None) -> str:
        return "NaN" if loss is None else format_value(sign * loss + 0.0)

    if state.best_step:
        of_best = (
            f"Step {state.best_step} had the {best_is} {measure}, {shown(best)}, and every command takes its "
            f"checkpoint, as in: looptrain chat {quoted(checkpoint)}"
        )
    if step == 0:
        return [f"{of_best}, so the result is the model that it started from. {lower}."]
    if step != state.step:
        return []
    worsened = f"the held-out {measure} {'fell' if is_reward else 'rose'}"
    got_worse = comparison and direction("loss", comparison["difference"]["loss"]) < 0
    if got_worse or (has_diverged(start, end) and not is_reward):
        rise = f"from {shown(start)} to {shown(end)}"
        return [f"The model got worse: {worsened} {rise}. {lower}, or fewer epochs. {of_best}"]
    at_best = Measurement.read(folder.measurement(state.best_eval["step"]))
    is_clear = at_best and final and direction("loss", loss_change(at_best, final)) < 0
    is_far = has_diverged(best, end) and not is_reward
    if state.best_step and (is_far or (is_clear and end > best + abs(best) * _NOTABLE)):
        return [
            f"The model overfitted: {worsened} again, to {shown(end)}. Try fewer epochs, "
            f"more rows, or eval.patience. {of_best}"
        ]
    return []
