"""The list of checks, in the order in which they run, each with the remedy for its failure."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from looptrain.config.schema import Config, TrainConfig
from looptrain.doctor import machine
from looptrain.doctor.check import Check, run_check
from looptrain.doctor.own_run import OwnRun
from looptrain.doctor.paths import Paths
from looptrain.doctor.runs import Runs
from looptrain.runtime.device import detect
from looptrain.runtime.processes import Processes, distributed_job

Listed = tuple[str, Callable[[], str], str]
_REPORT = "Upgrade torch and transformers, and report this output if that does not help."
_SLOWER = f"Training checks this too, and would take a slower path. {_REPORT}"
_BITSANDBYTES = (
    "Run `pip install --upgrade bitsandbytes`, and `python -m bitsandbytes` for its own diagnosis."
)


def examine(config: Config | None) -> Iterator[Check]:
    """Run the checks, yielding each outcome. Every rank makes every check, and any rank's failure counts."""
    hardware = detect()
    yield run_check("versions", machine.versions, "Install looptrain again.")
    yield run_check("driver", partial(machine.driver, hardware), "Check that `nvidia-smi` works.")
    remedy = "Install the flash-attn build for this PyTorch, or uninstall it. Until then SDPA is used."
    yield run_check("flash-attn package", partial(machine.flash_attn_package, hardware), remedy)

    # With a GPU that cannot be used, the CPU can still show whether the rest is in order.
    device = "cpu" if hardware.gpu_fault else config.train.device if config else "auto"
    with ExitStack() as stack:
        folder = Path(
            stack.enter_context(TemporaryDirectory(prefix="looptrain-doctor-", ignore_cleanup_errors=True))
        )
        found: list[Processes] = []

        def join() -> str:
            found.append(stack.enter_context(distributed_job(TrainConfig(device=device))))
            return machine.device(found[0])

        joining = run_check("device", join, _REPORT)
        yield joining
        if joining.status == "failed":
            return
        (processes,) = found
        paths = Paths(folder / "own", hardware, processes.device, processes.placement.dtype)
        with _cache_in(folder):
            for listed in _of_the_machine(
                paths, Runs(processes.on_main(lambda: folder), processes), processes
            ):
                yield _worst(processes.all_gather(run_check(*listed)))
        for listed in _of_the_run(OwnRun(config, folder)) if config else []:
            yield _worst(processes.all_gather(run_check(*listed)))


def _of_the_machine(paths: Paths, runs: Runs, processes: Processes) -> list[Listed]:
    other_precision = f"Set another train.precision. {_REPORT}"
    return [
        *((name, partial(paths.precision, name), other_precision) for name in ("fp32", "bf16", "fp16")),
        ("tree attention", paths.tree_attention, _SLOWER),
        ("flash attention", paths.flash_attention, _SLOWER),
        ("efficient attention", paths.efficient_attention, _SLOWER),
        ("hybrid model", paths.hybrid, _SLOWER),
        ("flash-linear-attention", paths.flash_linear_attention, _SLOWER),
        ("experts", paths.experts, _SLOWER),
        ("chunked loss", paths.chunked_loss, _SLOWER),
        ("fused layers", paths.fused_layers, _SLOWER),
        ("sampler", paths.sampler, _SLOWER),
        ("CUDA graphs", paths.graphs, _SLOWER),
        ("recomputation", paths.recomputation, f"Set train.gradient_checkpointing = false. {_REPORT}"),
        ("4-bit", partial(paths.quantized, "nf4"), _BITSANDBYTES),
        ("8-bit", partial(paths.quantized, "int8"), _BITSANDBYTES),
        ("8-bit optimizer", paths.optimizer_8bit, _BITSANDBYTES),
        ("compilation", paths.compilation, f"Set train.compile = false. {_REPORT}"),
        ("save and resume", runs.resume, f"Check that the temporary folder has room. {_REPORT}"),
        (
            "out of memory",
            runs.out_of_memory,
            f"Set train.micro_batch_tokens well below what fits. {_REPORT}",
        ),
        (
            "collectives",
            partial(machine.collectives, processes),
            "On GPUs, run it again with NCCL_DEBUG=INFO.",
        ),
        ("FSDP", runs.fsdp, f'Set train.sharding = "none". {_REPORT}'),
    ]


def _of_the_run(run: OwnRun) -> list[Listed]:
    return [
        ("this run: start", run.starts, _REPORT),
        ("this run: packing", run.packing, _REPORT),
        ("this run: fast paths", run.fast_paths, _SLOWER),
        ("this run: compilation", run.compilation, f"Set train.compile = false. {_REPORT}"),
    ]


def _worst(of_ranks: list[Check]) -> Check:
    for rank, check in enumerate(of_ranks):
        if check.status == "failed":
            return replace(check, detail=f"on rank {rank}: {check.detail}") if len(of_ranks) > 1 else check
    return of_ranks[0]


@contextmanager
def _cache_in(folder: Path) -> Iterator[None]:
    """Use a temporary cache, so that the tiny runs leave nothing in the user's."""
    before = os.environ.get("LOOPTRAIN_CACHE")
    os.environ["LOOPTRAIN_CACHE"] = str(folder / "cache")
    try:
        yield
    finally:
        del os.environ["LOOPTRAIN_CACHE"]
        os.environ.update({"LOOPTRAIN_CACHE": before} if before else {})
