"""A reward with TRL's signature. It also writes what it was given into the file that a column names."""

import json


def low_ids(completion_ids, journal, trainer_state, unjudged=(), **columns):
    rewards = [sum(token < 136 for token in ids) / len(ids) for ids in completion_ids]
    # The rows with an even number get equal rewards.
    rewards = [value * (number % 2) for value, number in zip(rewards, columns["number"], strict=True)]
    rewards = [None if at in unjudged else value for at, value in enumerate(rewards)]
    if journal[0] and len(set(columns["number"])) < len(rewards):  # not in an evaluation
        with open(journal[0], "a") as file:
            file.write(json.dumps([trainer_state.global_step, completion_ids, rewards]) + "\n")
    return rewards


def abstains(**arguments):
    """In groups of three: None for all, for two, and then for one of each."""
    return low_ids(unjudged=(0, 1, 2, 3, 4, 6, 10, 14, 15), **arguments)


def fails_at_step_2(completion_ids, trainer_state):
    return [sum(ids) / (1 - trainer_state.global_step) for ids in completion_ids]
