"""Dialogues of plain tokens, to drive the sampler with."""

from concurrent.futures import Future

from looptrain.rollouts.sampling import Request


class Talk:
    """After each answer it adds a few tokens. With `drops`, it also takes back the start of that answer."""

    def __init__(self, prompt, key, turns=3, drops=False, images=()):
        self.answers, self.turns, self.drops, self.limit = [], turns, drops, len(prompt) + 90
        self.requests = [Request(prompt, 90, key, images, self)]
        self.waits_for = {}  # by the turn: a future that the test completes

    def add(self, answer):
        last = self.requests[-1]
        self.answers.append(answer)
        added = [10 + (last.key + at) % 50 for at in range(1 + last.key % 7)]
        prompt = last.prompt + answer.tokens[self.drops :] + added
        if len(self.answers) == self.turns or len(prompt) >= self.limit:
            return None
        self.requests.append(
            last._replace(prompt=prompt, max_tokens=self.limit - len(prompt), key=last.key + 99)
        )
        done = Future()
        done.set_result(None)
        return self.waits_for.get(len(self.answers), done)

    def next_request(self):
        return self.requests[-1] if len(self.requests) > len(self.answers) else None


def talks(count=6, **options):
    prefix = list(range(20, 44))
    return [Talk(prefix + [50 + at // 2] * (1 + at // 2), at + 1, **options) for at in range(count)]
