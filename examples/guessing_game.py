"""A game with a state, as an environment. It makes its own tasks, so it needs no rows.

TRL's GRPOTrainer takes the same class as its `environment_factory`.
"""

import random


class GuessingGame:
    def reset(self, **row) -> str:
        self.number, self.guesses = random.randint(1, 8), []
        return "I am thinking of a number from 1 to 8. Find it in as few guesses as you can."

    def guess(self, number: int) -> str:
        """Guess the number.

        Args:
            number: Your guess.
        """
        self.guesses.append(number)
        if number == self.number:
            return "Right."
        return "It is higher." if number < self.number else "It is lower."

    def get_reward(self) -> float:
        return 1 / (self.guesses.index(self.number) + 1) if self.number in self.guesses else 0.0
