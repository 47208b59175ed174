"""Moved: kept until its importers have switched."""

from looptrain.data.formats.tools import read_tool_file as read_tool_file
