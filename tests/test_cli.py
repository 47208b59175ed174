import gc
import subprocess
import sys
from importlib import metadata

import pytest

from looptrain.cli import main


def test_the_command_hides_its_imports_from_the_garbage_collector_and_leaves_it_on(tmp_path):
    code = "import gc, looptrain.cli; looptrain.cli.main(); print(gc.isenabled(), gc.get_freeze_count() > 0)"
    done = subprocess.run([sys.executable, "-c", code, "report", tmp_path], capture_output=True, text=True)
    assert done.stdout == "True True\n"


def test_a_program_that_calls_main_keeps_its_garbage_collectable(tmp_path):
    hidden = gc.get_freeze_count()
    assert main(["report", str(tmp_path)]) == 2
    assert gc.get_freeze_count() <= hidden


def test_version(capsys):
    with pytest.raises(SystemExit) as ended:
        main(["--version"])
    assert (ended.value.code, capsys.readouterr().out) == (0, f"looptrain {metadata.version('looptrain')}\n")
