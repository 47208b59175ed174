"""The tools, environments and rewards of the tiny agents."""

import asyncio
import json
import os
import random
import time
from pathlib import Path


def double(n: int) -> int:
    """Double it.

    Args:
        n: It.
    """
    time.sleep(random.SystemRandom().random() * float(os.environ.get("TOOL_DELAY", 0)))
    return 2 * n


class Counter:
    """Adds up what it is given, and asks once more after the first answer without a call."""

    def reset(self, number=None, **_):
        if Path(os.environ.get("BROKEN_IF", "/nowhere")).exists():
            raise ConnectionError("no sandbox")
        self.total, self.asked = 0, False
        self.target = random.randrange(100) if number is None else number
        return f" Reach {self.target}."

    async def add(self, n: int) -> int:
        """Add.

        Args:
            n: It.
        """
        await asyncio.sleep(random.SystemRandom().random() * float(os.environ.get("TOOL_DELAY", 0)))
        self.total += n
        return self.total

    def get_reply(self, answer):
        self.asked, was_asked = True, self.asked
        return None if was_asked else "Sure?"

    def get_reward(self):
        return self.total / 10


def noted(prompts, completions, completion_ids, environments, trainer_state, journal, number, **_):
    """Differs within nearly every group. Each rank writes down the episodes of its training steps."""
    values = [sum(ids) % 97 / 97 for ids in completion_ids]
    if trainer_state.epoch:
        totals = [value + each.total / 10 for value, each in zip(values, environments, strict=True)]
        lines = zip(prompts, completions, completion_ids, totals, strict=True)
        file = Path(f"{journal[0]}-{trainer_state.global_step}-{os.environ.get('RANK', 0)}")
        file.write_text(json.dumps(list(lines)))
    return values
