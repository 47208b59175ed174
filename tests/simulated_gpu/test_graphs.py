"""Planted faults in CUDA graphs."""

from contextlib import contextmanager

import pytest
import torch

from looptrain.kernels.four_bit import FourBitTensor

pytestmark = pytest.mark.usefixtures("counts")


@contextmanager
def waits_as_errors():
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert torch.cuda.get_sync_debug_mode() == 2
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_runs_the_operators_and_not_the_python(counts, mode):
    graph, factor, captures = torch.cuda.CUDAGraph(), 2, counts.captures
    with mode():
        x, position = torch.ones(2, 2, device="cuda"), torch.zeros(1, device="cuda")
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            position += 1
            result = (x * factor + position).T.reshape(-1).half()
    assert position.item() == 0 and result.isnan().all() and counts.captures == captures + 1
    factor, launches = 5, counts.launches
    graph.replay()
    graph.replay()
    assert counts.launches == launches + 2 and result.tolist() == [4.0] * 4


def test_a_wait_spoils_the_capture():
    graph, x = torch.cuda.CUDAGraph(), torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="previous error during capture"), torch.cuda.graph(graph):
        x += 1
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            x.sum().item()
    assert not torch.cuda.is_current_stream_capturing() and x.tolist() == [1] * 4
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


def test_in_the_debug_mode_a_wait_leaves_the_capture_valid():
    graph, x = torch.cuda.CUDAGraph(), torch.ones(4, device="cuda")
    with waits_as_errors(), torch.cuda.graph(graph):
        total = x.sum()
        with pytest.raises(RuntimeError, match="synchronizing"):
            total.item()
    graph.replay()
    assert total.item() == 4


@pytest.mark.parametrize(
    "copy", [lambda x, host: host.to("cuda", non_blocking=True), lambda x, host: x.copy_(host, True)]
)
def test_a_copy_from_the_host_is_refused(copy):
    x, host = torch.ones(4, device="cuda"), torch.ones(4).pin_memory()
    with pytest.raises(RuntimeError, match="between the host"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        copy(x, host)


def test_the_default_stream_cannot_capture():
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()


def test_a_graph_does_not_keep_its_inputs_alive():
    graph, layer = torch.cuda.CUDAGraph(), torch.nn.Linear(4, 4, device="cuda").requires_grad_(False)
    with torch.cuda.graph(graph):
        result = layer.weight * 2
    layer.weight.fill_(3)
    graph.replay()
    assert (result == 6).all()
    layer.weight.data = layer.weight.clone()
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


def test_graphs_of_one_pool_share_the_memory_for_what_lies_between(counts):
    x, pool = torch.ones(1024, device="cuda"), torch.cuda.graph_pool_handle()
    graphs, before = [torch.cuda.CUDAGraph() for _ in range(3)], counts.allocated
    for graph in graphs:
        with torch.cuda.graph(graph, pool=pool):
            x.copy_(x.sin().cos().exp())
    assert counts.allocated - before == 2 * 4096
    del graphs, graph
    assert counts.allocated == before


def test_a_wrapper_subclass_stays_on_the_card_and_can_be_captured():
    weight = FourBitTensor.of(torch.randn(2, 8, 64, device="cuda"), "nf4", False)
    graph, x = torch.cuda.CUDAGraph(), torch.zeros(2, 1, 64, device="cuda")
    assert weight.mT.is_cuda
    with torch.cuda.graph(graph):
        result = x @ weight.mT
    x.normal_()
    graph.replay()
    assert torch.equal(result, x @ weight.unpacked().mT)
