"""Tools and environments that misbehave, and the limits of an episode."""

import asyncio
import sqlite3
import sys
import threading

import pytest

from looptrain.errors import InputError
from tests.agents.cases import Scripted, call
from tests.agents.kit import Counter, double


def results(episode):
    return [each["content"] for each in episode.messages if each["role"] == "tool"]


def returning(function):
    def tool() -> str:
        """A tool."""
        return function()

    return tool


def raising(error):
    def fail():
        raise error

    return returning(fail)


@pytest.mark.parametrize(
    ("tool", "text", "told"),
    [
        (raising(ValueError("no such port")), call("tool"), "{'error': 'no such port'}"),
        (raising(KeyboardInterrupt()), call("tool"), "KeyboardInterrupt"),
        (returning(lambda: sys.exit(3)), call("tool"), "'3'"),
        (returning(lambda: 9**9999), call("tool"), "Exceeds the limit"),
        (double, call("triple", n=1), "There is no tool triple. The tools are: double."),
        (double, call("double"), "missing a required argument: 'n'"),
        (double, call("double", n=1, m=2), "unexpected keyword argument 'm'"),
        (double, "<tool_call>{double(1)", "could not be read"),
        (returning(threading.Event().wait), call("tool"), "timed out after 0.2 seconds"),
        (returning(lambda: asyncio.sleep(99)), call("tool"), "timed out after 0.2 seconds"),
    ],
)
def test_a_failure_is_told_to_the_model_and_counted(tool, text, told):
    agent = Scripted(tools=[tool], tool_timeout="0.2s" if "timed out" in told else "30s")
    episode = agent.play(text, "Sorry.")
    assert told in results(episode)[0] and told in agent.turns.decode(episode.requests[1].prompt)
    assert (episode.calls, episode.failures, episode.is_cut) == (1, 1, False)


def test_no_key_reaches_the_model_or_the_console(monkeypatch, capsys):
    monkeypatch.setenv("SEARCH_API_KEY", "abcdef123456")
    error = OSError("401 for https://me:pass@example.test/find?key=987654 with abcdef123456")
    told = results(Scripted(tools=[raising(error)]).play(call("tool")))
    told += results(Scripted(tools=[returning(lambda: "it is abcdef123456")]).play(call("tool")))
    assert told == ["{'error': '401 for https://example.test/find with ***'}", "it is ***"]
    assert "raised OSError: 401 for https://example.test/find with *** (at line" in capsys.readouterr().err


def test_sync_and_async_calls_of_a_turn_and_of_other_episodes_run_at_once():
    meeting = threading.Barrier(4)

    def sync() -> str:
        """Wait for the others."""
        return f"sync {meeting.wait(20) < 4}"

    async def concurrent() -> str:
        """Wait for the others."""
        return f"async {await asyncio.to_thread(meeting.wait, 20) < 4}"

    agent = Scripted(tools=[sync, concurrent])
    episodes = [agent.begin(), agent.begin()]
    for episode in episodes:
        agent.add(episode, f"{call('sync')}\n{call('concurrent')}")
    assert all(each.next_request() and results(each) == ["sync True", "async True"] for each in episodes)


def test_an_environment_keeps_to_one_thread_and_its_calls_to_their_order():
    class Notes:
        def reset(self, **_):
            self.database = sqlite3.connect(":memory:")
            self.database.execute("create table notes (text)")

        def note(self, text: str) -> list:
            """Note it.

            Args:
                text: It.
            """
            self.database.execute("insert into notes values (?)", [text])
            return [row[0] for row in self.database.execute("select text from notes")]

    episode = Scripted(environment=Notes).play("\n".join(call("note", text=text) for text in "ab"))
    assert results(episode) == ["['a']", "['a', 'b']"]


def test_an_environment_whose_call_hangs_goes_on_and_is_not_used_again():
    class Hanging(Counter):
        def hang(self) -> str:
            """Hang."""
            threading.Event().wait()

    agent = Scripted(environment=Hanging, tool_timeout="0.5s")
    hung, sound = agent.play(call("hang"), call("add", n=2)), agent.play(call("add", n=1))
    assert "timed out" in results(hung)[0] and results(hung)[1] == "2"
    for episode in sound, hung:
        agent.toolbox.give_back(episode.environment)
    assert agent.toolbox.take_environment() is sound.environment


@pytest.mark.parametrize(
    ("keys", "max_tokens", "kept"), [({}, 9000, 2048), ({"max_result_tokens": 9}, 600, 9), ({}, 600, 270)]
)
def test_a_huge_result_is_cut_and_leaves_space_for_an_answer(keys, max_tokens, kept):
    agent = Scripted(tools=[returning(lambda: "x" * 10**8)], **keys)
    episode = agent.play(call("tool"), "Done.", max_tokens=max_tokens)
    assert results(episode) == ["x" * kept + " [cut]"] and not episode.is_cut


def test_the_token_limit_counts_results_and_an_episode_ends_in_an_answer():
    agent, text = Scripted(tools=[double]), call("double", n=2)
    between = len(agent.play(text).tokens) - len(text) - 1
    assert agent.play(text, max_tokens=len(text) + between + 8).requests[1].max_tokens == 7
    episode = agent.play(text, max_tokens=len(text) + between + 1)
    assert episode.is_cut and [each["role"] for each in episode.messages] == ["assistant"]


def test_calls_in_the_last_turn_or_in_a_cut_answer_are_not_run():
    agent = Scripted(tools=[double], max_turns=2)
    episode = agent.play(call("double", n=1), call("double", n=2))
    assert results(episode) == ["2"] and episode.calls == 1 and episode.is_cut
    assert agent.answer(episode := agent.begin(), call("double", n=1), end="") is None
    assert episode.calls == 0 and episode.is_cut


def test_an_environment_answers_a_turn_without_a_call():
    episode = Scripted(environment=Counter).play("Four.", call("add", n=4), "Yes.")
    assert [each["role"] for each in episode.messages] == [
        "assistant",
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert episode.messages[1]["content"] == "Sure?" and not episode.is_cut and episode.next_request() is None


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ([{"type": "text", "text": "a"}] * 2, "aa"),
        ([{"type": "text"}], "[{'type': 'text'}]"),
        ([{"type": "image"}], "[{'type': 'image'}]"),
        ([], "[]"),
    ],
)
def test_only_content_parts_stand_for_their_text(value, text):
    assert results(Scripted(tools=[returning(lambda: value)]).play(call("tool"))) == [text]


def test_a_hook_that_hangs_stops_the_run_unless_a_call_hung_before():
    class Hanging(Counter):
        def hang(self) -> str:
            """Hang."""
            threading.Event().wait()

        get_reward = hang

    agent = Scripted(environment=Hanging, tool_timeout="0.05s")
    assert agent.play(call("hang")).environment.reward() is None
    with pytest.raises(InputError, match=r"get_reward took over 0.5 s. Raise method.tool_timeout"):
        agent.begin().environment.reward()


def test_without_tools_nothing_counts_as_a_call():
    game = type("Game", (), {"reset": lambda _: None, "get_reply": lambda _, answer: answer[:11]})
    episode = Scripted(environment=game).play(call("add", n=1))
    assert episode.messages[1] == {"role": "user", "content": "<tool_call>"} and not episode.calls


def test_an_image_as_a_result_stops_the_run():
    episode = Scripted(tools=[returning(lambda: [{"type": "image", "image": object()}])]).play(call("tool"))
    assert "tool returned an image" in str(episode.error)


class WithoutReset:
    pass


class WithHelper(Counter):
    def helper(self, value):
        return value


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tools": [lambda n: n]}, "<lambda> cannot be described to the model .* type hints and a docstring"),
        ({"tools": [double, double]}, "two tools are named double"),
        ({"environment": WithoutReset}, r"in WithoutReset, it has no method reset\(self, \*\*row\)"),
        ({"environment": WithHelper}, "helper cannot be described .* begin its name with _"),
        ({"environment": lambda: 1 / 0}, "starting it raised ZeroDivisionError"),
    ],
)
def test_what_is_no_tool_or_environment_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        Scripted(**keys)
