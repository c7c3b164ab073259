"""The suite's fairness: right rivals, a check that can fail, and a table that shows losses."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bench import allocator, graphs, limit, memory, peers, report
from bench.case import Case, matches
from gcnkern import Graph, reference

CPU = torch.device("cpu")


@pytest.fixture
def operator():
    return reference.scaled_laplacian(peers.adjacency(graphs.power_law(60, 6)))


def test_rival_loops_are_right_and_leave_their_input_alone(operator):
    x, coefficients = torch.randn(3, 60, 5), [0.5, -1.0, 0.25, 2.0, 1.5]
    before = x.clone()
    for loop in peers.filter_loops(operator, x[0], coefficients).values():
        expected = reference.chebyshev_filter(operator, x[0].numpy(), coefficients)
        np.testing.assert_allclose(loop(), expected, atol=1e-5)
    for loop in peers.basis_loops(operator, x, 5).values():
        expected = reference.chebyshev_basis(operator, x.numpy(), 5)
        np.testing.assert_allclose(loop(), expected, atol=1e-5)
    assert torch.equal(x, before)


@pytest.mark.parametrize("wrong", [1.001, float("nan")])
def test_one_wrong_element_stops_a_case_before_it_is_timed(wrong):
    right, other = torch.ones(50, 4), torch.ones(50, 4)
    other[17, 2] = wrong
    benchmark = SimpleNamespace(extra_info={})
    with pytest.raises(AssertionError):
        Case(benchmark, CPU).race(
            "work", lambda: right, {"peer": lambda: other}, matches(np.ones((50, 4)))
        )
    assert "seconds" not in benchmark.extra_info


def test_the_table_has_ratios_to_the_fastest_peer_and_marks_losses():
    def case(graph, seconds):
        facts = {"work": "spmm", "device": "cpu", "real": True, "graph": graph, "seconds": seconds}
        return {"extra_info": {**facts, "peers": {"SciPy": 16.0, "torch CSR": 4.0}}}

    run = {"machine_info": {"summary": ""}, "benchmarks": [case("a", 0.5), case("b", 8.0)]}
    lines = report.render(run).splitlines()[-3:]
    assert [[cell.strip() for cell in line.split("|")[5:-1]] for line in lines] == [
        ["32.00", "8.00", "8.00", ""],
        ["2.00", "0.50", "0.50", "lost"],
        ["8.00", "2.00", "2.00", ""],
    ]


def test_the_limit_reads_every_row_that_is_sent():
    edge_index = torch.stack([torch.arange(31), torch.zeros(31, dtype=torch.long)])
    graph = Graph.from_edge_index(edge_index, num_nodes=32)
    marks = (1 << torch.arange(32)).int().unsqueeze(1).repeat(1, 16)
    written = limit.of_product(graph, marks.view(torch.float32))().view(torch.int32)
    assert (written[0] == 2**31 - 1).all()


def test_the_report_gives_the_share_of_the_limit():
    facts = {"work": "spmm", "device": "cpu", "peers": {"SciPy": 4.0}, "seconds": 2.0}
    cases = [{"extra_info": facts | {"limit": seconds}} for seconds in (0.5, 2.0)]
    lines = report.render({"machine_info": {"summary": ""}, "benchmarks": cases}).splitlines()
    notes = [line.split("|")[-2].strip() for line in lines[-3:]]
    assert notes == [f"{share}% of the limit" for share in (25, 100, 50)]


def test_peak_memory_counts_what_is_held_at_once():
    def call():
        for _ in range(3):
            torch.empty(1000), torch.empty(500)

    assert memory.peak_bytes(call, CPU) == 6000


@pytest.mark.parametrize(
    "edges", [graphs.grid(5), graphs.power_law(900, 8), graphs.block_model(1200, 8)]
)
def test_generated_graphs_are_simple_and_undirected(edges):
    matrix = peers.adjacency(edges)
    assert matrix.nnz == edges.edge_index.shape[1] > 5 * edges.num_nodes
    assert (matrix != matrix.T).nnz == 0
    assert not matrix.diagonal().any()


def test_the_report_takes_any_peer_gives_variants_rows_and_leaves_out_failures():
    facts = {"work": "both", "device": "cpu", "real": True, "graph": "a", "seconds": 1.0}
    facts |= {"peers": {"newcomer": 8.0}, "variants": {"alone": 4.0}, "stalled": True}
    cases = [{"extra_info": facts}, {"extra_info": {"device": "cpu"}}]
    lines = report.render({"machine_info": {"summary": ""}, "benchmarks": cases}).splitlines()
    heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines[3:])
    assert heading[4:] == ["newcomer", "Notes"]
    assert rows == [
        ["alone", "a", "", "4000", "2.00", "most rounds stalled"],
        ["both", "a", "", "1000", "8.00", "most rounds stalled"],
    ]


@pytest.mark.parametrize("name", ["steady", "default"])
def test_the_allocator_is_named_after_the_variables_that_choose_it(name, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": "kept", "MALLOC_MMAP_MAX_": "7"})
    assert allocator.in_use() == "custom"
    monkeypatch.setattr(os, "environ", allocator.environment(name))
    assert allocator.in_use() == name and os.environ["PATH"] == "kept"
    assert os.environ.get("MALLOC_MMAP_MAX_") == {"steady": "0", "default": None}[name]
