"""Synthetic tools, and chats that use them."""

from tests.data.bench import say


def tool(name, description, required, **properties):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def call(name, number=1, **arguments):
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(text, number=1):
    return say("tool", text, name="tides", tool_call_id=f"call{number:05}")


# Its parameters are not in alphabetical order, and Ollama knows no `default`.
TIDES = tool(
    "tides",
    'Gives the "tides" <now> & later, in Bréhat too.',
    ["port"],
    port={"description": "Where", "type": "string"},
    days={"type": "integer", "description": "How many", "default": 1},
)
CALLING = say("assistant", "", tool_calls=[call("tides", port="Bréhat", days=2)])
ROUND_TRIP = [
    say("system", "Be brief."),
    say("user", "Tides?"),
    CALLING,
    result('{"high": "9:00"}'),
    say("assistant", "At nine."),
    say("user", "Sure?"),
    say("assistant", "Yes."),
]
PARALLEL = [
    say("user", "Both?"),
    say(
        "assistant", "Wait.", tool_calls=[call("tides", port='a "b" <c>'), call("tides", 2, port="d", days=3)]
    ),
    result("Low."),
    result("High.", 2),
    say("user", "And?"),
    say("assistant", "They differ."),
]


def prompts_of(chat):
    """The messages before each answer."""
    return [chat[:index] for index, message in enumerate(chat) if message["role"] == "assistant"]
