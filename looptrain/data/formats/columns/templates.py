"""Moved: kept until its importers have switched."""

from looptrain.data.formats.templates import ColumnTemplate as ColumnTemplate
