"""Moved: kept until its importers have switched."""

from looptrain.data.formats.detect import UnclearColumns as UnclearColumns
