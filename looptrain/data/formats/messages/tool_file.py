"""Reading a file of tool schemas."""

import io
import json
from pathlib import Path
from typing import Any

from looptrain.data.formats.messages.tools import read_tools
from looptrain.data.read.json_stream import JsonStream
from looptrain.data.read.row import RowError
from looptrain.errors import InputError


def read_tool_file(path: Path) -> list[dict[str, Any]]:
    """The tools in a JSON file, in OpenAI's form.

    The file holds a list of tools, an object with such a list under "tools", or tools one after another. Each
    tool is a schema, bare or inside {"type": "function", "function": ...}.
    """
    tools = []
    stream = JsonStream(path, io.StringIO(_text_of(path)))
    try:
        while stream.peek():
            value = stream.read_value().value
            if isinstance(value, RowError):
                raise value
            tools += read_tools(value.get("tools", value) if isinstance(value, dict) else value)
    except RowError as error:
        raise InputError(f"{path}: {error}.") from None
    if not tools:
        raise InputError(f"{path} holds no tool. Write a list of schemas, each with a name and parameters.")
    return tools


def _text_of(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Name a JSON file of tools.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not Unicode text. Save it as UTF-8.") from None
