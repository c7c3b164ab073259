"""Streams, capture, waits for the host and repeatable bits. Most of these need a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from emulator.library import emulated_kernels
from emulator.torch_costs import torch_costs
from gpu_answers import gpu_answers

import gcnkern

NODES = 600
# About half a second, in which the host queues the work of a test.
PAUSE_CYCLES = 10**9


class Workload:
    """Forward and backward on a graph with a hub. Learned and fixed weights take other kernels."""

    def __init__(self, device):
        edges = torch.randint(NODES, (2, 9000))
        edges[1, :3000] = 7
        self.weight = torch.rand(9000).to(device).requires_grad_()
        self.graph = gcnkern.Graph.from_edge_index(edges.to(device), self.weight, NODES)
        self.fixed = gcnkern.Graph.from_edge_index(edges.to(device), self.weight.detach(), NODES)
        self.coefficients = torch.randn(5).to(device).requires_grad_()
        self.layers = [gcnkern.GCNConv(256, 8).to(device), gcnkern.ChebConv(256, 8, 3).to(device)]
        self.x = torch.randn(NODES, 256).to(device).requires_grad_()

    def __call__(self):
        operator = gcnkern.scaled_laplacian(self.graph)
        outputs = [
            gcnkern.spmm(self.graph, self.x),
            gcnkern.chebyshev_filter(operator, self.x, self.coefficients),
            gcnkern.chebyshev_basis(operator, self.x[:, :8], 4),
            gcnkern.spmm(self.graph, self.x[:, :8], reduce="max"),
            gcnkern.chebyshev_filter(
                gcnkern.scaled_laplacian(self.fixed), self.x[:, :8], self.coefficients
            ),
            *(layer(self.x, self.graph) for layer in self.layers),
        ]
        inputs = self.x, self.weight, self.coefficients
        gradients = torch.autograd.grad(sum(y.square().sum() for y in outputs), inputs)
        return [tensor.detach() for tensor in (*outputs, *gradients)]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_results_repeat_bit_for_bit(device):
    work = Workload(device)
    first = work()
    for _ in range(10 if device.type == "cuda" else 1):
        assert_same_bits(work(), first)


def test_work_waits_for_the_current_stream(gpu):
    work, stream = Workload(gpu), torch.cuda.Stream()
    x = work.x.detach().clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = work()
        work.x.detach().fill_(torch.nan)
        torch.cuda._sleep(PAUSE_CYCLES)
        work.x.detach().copy_(x)
        assert_same_bits(work(), expected)


def test_the_emulated_host_never_waits_with_a_prepared_graph():
    with emulated_kernels() as device, gpu_answers():
        work = Workload("cpu")
        device.reset()
        with torch_costs() as costs:
            work()
    assert device.launches > 0
    assert (device.waits, costs.waits) == (0, [])


def test_the_host_never_waits_with_a_prepared_graph(gpu):
    work = Workload(gpu)
    work()  # loading a kernel, or growing torch's pool, may wait
    work()
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.cuda._sleep(4 * PAUSE_CYCLES)
        paused = torch.cuda.Event()
        paused.record()
        work()
        assert not paused.query()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(function):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function()  # torch sets cuBLAS up on a stream's first use, which cannot be captured
    with torch.cuda.graph(graph, stream=stream):
        return graph, function()


def test_a_captured_graph_replays_on_new_values(gpu):
    work = Workload(gpu)
    graph, results = captured(work)
    work.x.detach().normal_()
    work.weight.detach().uniform_()
    graph.replay()
    assert_same_bits(results, work())


def test_preparing_a_graph_can_be_captured(gpu):
    edges, x = torch.randint(NODES, (2, 9000), device=gpu), torch.randn(NODES, 16, device=gpu)

    def prepare_and_multiply():
        return gcnkern.spmm(gcnkern.Graph.from_edge_index(edges, num_nodes=NODES), x)

    graph, result = captured(prepare_and_multiply)
    edges[1, :3000] = 7
    graph.replay()
    assert_same_bits(result, prepare_and_multiply())


def test_an_edge_list_that_a_replay_rewrites_is_read_anew(gpu):
    edges, x = torch.randint(NODES, (2, 9000), device=gpu), torch.randn(NODES, 16, device=gpu)
    layer, source = gcnkern.GCNConv(16, 16).to(gpu), edges.clone()
    graph, _ = captured(lambda: edges.copy_(source))
    layer(x, edges)
    source.random_(NODES)
    graph.replay()
    assert_same_bits(layer(x, edges), layer(x, source))


def test_a_thread_that_is_new_to_cuda(gpu):
    work = Workload(gpu)
    expected = gcnkern.spmm(work.graph, work.x)
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(gcnkern.spmm, work.graph, work.x).result(), expected)


def test_a_gpu_that_is_not_current(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    work = Workload(torch.device("cuda:1"))
    with torch.cuda.device(1):
        expected = work()
    with torch.cuda.device(0):
        assert_same_bits(work(), expected)
        assert torch.cuda.current_device() == 0


def test_rows_that_lie_beyond_32_bits(gpu):
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free GPU memory")
    x = torch.empty_strided((3, 8), (2**31 + 8, 1), dtype=torch.float16, device=gpu)
    x.copy_(torch.randn(3, 8))
    cycle = gcnkern.Graph.from_edge_index(torch.tensor([[0, 1, 2], [1, 2, 0]], device=gpu))
    assert_same_bits(gcnkern.spmm(cycle, x).cpu(), x.cpu().roll(1, 0))
