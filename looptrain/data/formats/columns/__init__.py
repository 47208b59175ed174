"""Moved: kept until its importers have switched."""
