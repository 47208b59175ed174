"""Moved: kept until its importers have switched."""

from looptrain.data.prompt_rows import TrainedSource as TrainedSource
from looptrain.data.prompt_rows import find_prompt_files as find_prompt_files
from looptrain.data.prompt_rows import rows_in as rows_in
