"""An agent is a model with tools or an environment. This plays its episodes, in training and after it."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from looptrain.data.formats.records import ChatRecord
from looptrain.errors import InputError
from looptrain.rollouts.episodes import Episode
from looptrain.rollouts.sampled import TokenSampler
from looptrain.rollouts.sampling import Sampling, Seed, noise_key
from looptrain.rollouts.tools import Environment, Toolbox
from looptrain.rollouts.turns import TurnFormat
from looptrain.runtime.processes import Processes, Value


class Start(NamedTuple):
    """What an episode begins with."""

    chat: ChatRecord  # its `place` names the row in a message
    columns: Mapping[str, Any]  # for the environment's `reset`
    task_seed: Seed  # for whatever `reset` draws at random
    seed: Seed  # for sampling


@dataclass(frozen=True)
class Agent:
    toolbox: Toolbox
    turns: TurnFormat

    def play(
        self,
        starts: Sequence[Start],
        sampler: TokenSampler,
        sampling: Sampling,
        max_tokens: int,
        processes: Processes,
        finish: Callable[[dict[int, Episode]], Value],
        remedy: str,
    ) -> list[Value]:
        """Play the episodes, which the ranks divide among them in order. Call it on every rank.

        Each rank gives its own to `finish`, by their indices, while their environments are as they ended.
        All get every rank's result.
        """
        first, end = (len(starts) * (processes.rank + each) // processes.world_size for each in (0, 1))
        episodes: dict[int, Episode] = {}

        def begin() -> None:
            for at in range(first, end):
                chat, columns, task_seed, seed = starts[at]
                environment = self.toolbox.take_environment()
                try:
                    task = new_task(environment, columns, task_seed)
                    episodes[at] = Episode(self.toolbox, self.turns, chat, environment, task)
                    episodes[at].begin(sampler, max_tokens, seed)
                except InputError as error:
                    raise InputError(f"{chat.place}: {error}") from None

        def finish_unless_failed() -> Value:
            for episode in episodes.values():
                if episode.error:
                    raise InputError(f"{episode.chat.place}: {episode.error}")
            return finish(episodes)

        with redirect_stdout(sys.stderr):  # stdout is for a command's result, and tools may print
            processes.on_every_rank(begin)
            sampler.converse([*episodes.values()], sampling, remedy=remedy)
            results = processes.on_every_rank(finish_unless_failed)
        for episode in episodes.values():  # not after an exception, when some may still be at work
            self.toolbox.give_back(episode.environment)
        return results


def new_task(environment: Environment | None, columns: Mapping[str, Any], seed: Seed) -> str:
    """Reset the environment, and return its text for the prompt. With one seed, `random` draws one task."""
    if not environment:
        return ""
    with seeded(noise_key(seed) % 2**32):
        return environment.reset(columns)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, and afterwards give the host's back as they were."""
    pythons, numpys, torchs = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        torch.set_rng_state(torchs)
