import gc
import os
import shutil
import sys
import warnings
from functools import cache
from pathlib import Path

import pytest

os.environ.update(WANDB_MODE="offline", WANDB_SILENT="true", TOKENIZERS_PARALLELISM="false")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
if sys.platform == "linux" and shutil.which("g++"):
    os.environ.setdefault("CXX", str(Path(__file__).parent / "fixtures/unoptimized-g++"))
    # Or each process that compiles would start another interpreter, to try the CPU's vector instructions.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# No test cuts the power, and waiting for the disk is a tenth of a tiny run. A bad descriptor still raises.
os.fsync = os.fstat

# In these folders and files, a run of a plain Llama skips the probes unless its test is marked `probed`.
_UNPROBED = {"agents", "checkpoint", "commands", "export", "methods", "reporting", "tasks"}
_UNPROBED |= {"test_true_verdicts.py", "test_conclusion.py", "test_python.py"}


def pytest_addoption(parser):
    parser.addoption(
        "--simulate",
        choices=["h100", "t4"],
        help="run only the tests that need a GPU, on this simulated card",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "probed: runs the probes, though the tests around it skip them")
    if name := config.getoption("simulate"):
        from tests.simulated_gpu import install

        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of what it imports
            install(name)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries' objects last as long as the process, so looking for garbage among them wastes time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_generate_tests(metafunc):
    if "card" in metafunc.fixturenames:
        from tests.gpu.card import present_card

        if found := present_card(metafunc.config):
            metafunc.parametrize("card", [found], ids=[found.name], indirect=True, scope="session")


def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if not _runs_here(item, config.getoption("simulate"))]
    if items and left_out == items and not config.getoption("simulate"):
        raise pytest.UsageError("these tests need a GPU, and PyTorch finds none: add --simulate h100 or t4")
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if _runs_here(item, config.getoption("simulate"))]
    # Files with slow tests come first, or one worker would still be at them when the other has finished.
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path.name != "test_simulated_cards.py", item.path not in slow_files))


def _runs_here(item, simulated):
    """A simulated card changes the whole process, so the tests that do not ask for it stay out of it."""
    if "card" not in item.fixturenames:
        return not simulated
    if simulated:
        marker = item.get_closest_marker("cards")
        return simulated in (marker.args if marker else ["h100"])
    return hasattr(item, "callspec") and "card" in item.callspec.params  # there is a real GPU


@pytest.fixture(scope="session")
def card(request):
    """The real GPU, or the one that `--simulate` names. With neither, a test that asks for it is left out."""
    from looptrain.runtime.device import gpu_fault

    assert gpu_fault() is None
    return request.param


@pytest.fixture
def counts(card):
    """The simulator's live counts. They last for the process, so a test looks at how they change."""
    from tests.simulated_gpu import counts

    if not card.simulated:
        pytest.skip("only a simulated card keeps counts")
    return counts


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["LOOPTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _quick_garbage_collection():
    """Each run collects garbage a few times, and would go through every imported library's objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _probes_where_they_matter(request, monkeypatch):
    is_probed = request.node.get_closest_marker("probed")
    if _UNPROBED & {request.path.parent.name, request.path.name} and not is_probed:
        from tests.unprobed import skip_probes

        skip_probes(monkeypatch)


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real public data files."""
    folder = os.environ.get("LOOPTRAIN_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set LOOPTRAIN_TEST_DATA to the folder of real data files")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("llama")` is the folder of a random model of that architecture, with a tokenizer."""
    from tests.tiny import save_model

    made = {}

    def folder(architecture="llama", **changes):
        key = architecture, repr(changes)
        if key not in made:
            made[key] = save_model(tmp_path_factory.mktemp(architecture), architecture, **changes)
        return made[key]

    return folder


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    """`seeing_model("gemma3")` is the folder of a random model of that family, with its processor."""
    from tests.images.families import save_family

    return cache(lambda family="idefics3": save_family(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def image_run(seeing_model, tmp_path):
    """`image_run(family, changes)` is the config of a run on `rows`, which lie beside three pictures."""
    from tests.images.families import CHATS, save_pictures
    from tests.runs import settings
    from tests.tiny import write_jsonl

    save_pictures(tmp_path)

    def config(family="idefics3", *changes, rows=None, name="run"):
        file = write_jsonl(tmp_path / f"{name}.jsonl", rows or [{"messages": each} for each in CHATS])
        return settings(seeing_model(family), file, tmp_path / name, {"data.eval_size": 0}, *changes)

    return config


@pytest.fixture(scope="session")
def sums_file(tmp_path_factory):
    """With 5 rows held out, 18 are left: four steps of 4, and a short one of 2."""
    from tests.tiny import sums, write_jsonl

    return write_jsonl(tmp_path_factory.mktemp("data") / "sums.jsonl", sums(23))


@pytest.fixture
def tiny_run(tiny_model, sums_file, tmp_path):
    """`tiny_run({"train.epochs": 2})` is the config of a quick fp32 run of a tiny Llama."""
    from tests.runs import settings

    def config(*changes, name="run"):
        return settings(tiny_model(), sums_file, tmp_path / name, *changes)

    return config


@pytest.fixture(scope="session")
def method_run(tiny_model, tmp_path_factory):
    """`method_run(case, folder, changes)` is a config. With `adapter`, it continues one that is not zero."""
    from looptrain.config.schema import LoraConfig
    from looptrain.model.lora import add_adapter
    from tests.methods.cases import CASES, EXACT, rows_for
    from tests.reference import wake_adapter
    from tests.runs import settings
    from tests.tiny import make_model, write_jsonl

    root = tmp_path_factory.mktemp("methods")
    lora = LoraConfig(rank=4, targets=["all-linear", "lm_head"])
    wake_adapter(add_adapter(make_model(), lora, [])).save_pretrained(
        root / "adapter", save_embedding_layers=False
    )
    teacher = tiny_model("gemma2", vocab_size=320)  # with a soft cap, and a padded vocabulary

    def config(case, folder, *changes, adapter=False):
        method = {f"method.{key}": value for key, value in CASES[case].items()}
        method |= {"method.teacher": str(teacher)} if case.startswith("distill") else {}
        Path(folder).parent.mkdir(exist_ok=True)
        rows = write_jsonl(Path(f"{folder}.jsonl"), rows_for(CASES[case]["name"], f"{folder}.journal"))
        start = {"lora.adapter": str(root / "adapter")} if adapter else {}
        return settings(tiny_model(), rows, folder, EXACT, method, start, *changes)

    return config
