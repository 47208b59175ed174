"""GRPO's samples for an agent: each rank plays its own episodes, and calls the rewards on them."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from looptrain.batching.plan import Step
from looptrain.data.example import Example
from looptrain.data.render.renderer import chat_of
from looptrain.methods.context import Context
from looptrain.methods.rewards import Judged, Played, Rewards, joined, place_of, row_of
from looptrain.rollouts.agent import Agent, Start
from looptrain.rollouts.episodes import Episode
from looptrain.rollouts.sampled import REMEDY
from looptrain.rollouts.sampling import Sampling, Seed


class Draw(NamedTuple):
    """One sample to make."""

    row: Example
    task_seed: Seed  # the same throughout a group
    seed: Seed


def play(
    agent: Agent, rewards: Rewards, draws: Sequence[Draw], sampling: Sampling, step: Step, context: Context
) -> Judged:
    """Each draw's transcript, with `stopped` and `played` in its extras. Call it on every rank."""
    rows, limit = [each.row for each in draws], context.config.method.sampled_tokens
    starts = [
        Start(
            replace(chat_of(row), place=place_of(row, context.data)), row_of(row)["columns"], task_seed, seed
        )
        for row, task_seed, seed in draws
    ]

    def judge(episodes: dict[int, Episode]) -> Judged | None:
        samples, to_judge = [], []
        for at, episode in episodes.items():
            of_tools = episode.calls, episode.failures, episode.tool_seconds
            played = Played(episode.task, episode.messages, episode.examples(rows[at]), *of_tools)
            extras = {"stopped": not episode.is_cut, "played": played}
            samples.append(replace(episode.transcript(rows[at]), extras=extras))
            # An environment is not sent to the other ranks.
            to_judge.append(replace(samples[-1], extras=extras | {"environment": episode.environment}))
        return (samples, rewards(to_judge, step, context.total_steps)) if samples else None

    of_ranks = agent.play(starts, context.sampler, sampling, limit, context.processes, judge, REMEDY)
    return joined(list(filter(None, of_ranks)))


def have_one_task(group: Sequence[Example]) -> bool:
    return len({each.extras["played"].task for each in group}) == 1


def episode_metrics(played: Sequence[Played], with_time: bool = True) -> dict[str, float]:
    """Means over the episodes."""
    columns: dict[str, list[float]] = {
        "turns": [sum(message["role"] == "assistant" for message in each.messages) for each in played],
        "tool_calls": [each.calls for each in played],
        "tool_failures": [each.failures for each in played],
    }
    columns |= {"tool_seconds": [each.tool_seconds for each in played]} if with_time else {}
    return {name: fmean(values) for name, values in columns.items()}
