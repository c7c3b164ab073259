"""Files as pandas, networkx and the graph archives save them, and tables that hold no edges."""

import gzip
import io

import numpy as np
import pytest
from file_cases import edges, lines

PAIRS = [(0, 3, 1), (2, 0, 1)]
WEIGHTED = [(0, 3, 2), (2, 0, 0.5)]
PATTERN = "%%MatrixMarket matrix coordinate pattern general"


@pytest.mark.parametrize(
    "text",
    [
        "Unnamed: 0,source,target / 0,2,0 / 1,0,3",
        "Unnamed: 0.1,Unnamed: 0,a,b / 0,7,2,0 / 1,4,0,3",
        "source,target,idx / 2,0,0 / 0,3,1",
        "level_0,index,source,target / 0,0,2,0 / 1,1,0,3",
        "source,target,relation / 2,0,cites / 0,3,extends",
        "#,source,target / 1,2,0 / 2,0,3",
        ",0,1 / 0,2,0 / 1,0,3",
        "\t0\t1 / 0\t2\t0 / 1\t0\t3",
        " 0 1 / 0 2 0 / 1 0 3",
        " source target / 0 2 0 / 1 0 3",
        "Unnamed: 0,0,1 / 0,2,0 / 1,0,3",
        "0,1 / 2.0,0.0 / 0.0,3.0",
        "2 0 {} / 0 3 {}",
        "2,0,{'colour': 'red'} / 0,3,{}",
        'source,target,note / 2,0,"one / 5,6,two" / 0,3,x',
        'source,target,note / 2,0,"one /  / # two" / 0,3,x',
        'source\ttarget\tnote / 2\t0\t"one / two" / 0\t3\tx',
        '"edge / label",source,target / x,2,0 / y,0,3',
    ],
)
def test_two_unweighted_edges(read, text):
    graph = read(lines(text))
    assert edges(graph) == PAIRS and "unweighted" in repr(graph)


@pytest.mark.parametrize(
    "text",
    [
        "0,1,2 / 2.0,0.0,0.5 / 0.0,3.0,2.0",
        ",0,1,2 / 0,2,0,0.5 / 1,0,3,2.0",
        "0,1,weight / 2,0,0.5 / 0,3,2",
        "source,target,0 / 2,0,0.5 / 0,3,2",
        "Unnamed: 0,source,target,cost / 0,2,0,0.5 / 1,0,3,2",
        "2 0 {'weight': 0.5} / 0 3 {'weight': 2}",
        "2\t0\t{'weight': np.float64(0.5)} / 0\t3\t{'weight': np.int64(2)}",
        "2,0,{'a': {'weight': 7}, 'weight': 0.5, 'b': 1} / 0,3,{'c': \"'weight': 9\", 'weight': 2}",
    ],
)
def test_two_weighted_edges(read, text):
    assert edges(read(lines(text))) == WEIGHTED


def test_an_edge_with_no_weight_attribute_weighs_one(read):
    assert edges(read("0 1 {}\n" * 200 + "1 0 {'weight': 3}")) == [(0, 1, 200), (1, 0, 3)]


def test_attributes_are_not_evaluated(read, tmp_path):
    with pytest.raises(ValueError, match="line 1"):
        read(f"0 1 {{'weight': open({str(tmp_path / 'sprung')!r}, 'w')}}\n")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,target,n / 2,0,0 / 0,3,1", "row numbers"),
        ("X,from,to / 1,2,0 / 2,0,3", "row numbers"),
        ("idx,a,b / 0,2,0 / 1,0,3", "which columns hold the ids"),
        ("n,a,b / 0,2,1 / 1,1,3", "which columns hold the ids"),
        ("n,a,b,weight / 0,ant,bee,0.5 / 1,bee,cat,2", "which columns hold the ids"),
        ("0,2,0 / 1,0,3 / 2,3,1 / 3,1,2", "row numbers"),
        ("0,1,2 / 2,0,0.5 / 0,3,2.0", "names the columns"),
        ("4 3 / 0 1 / 1 2 / 2 3", "counts the nodes and edges"),
        ("4 3 / 1 2 / 2 3 / 3 4", "counts the nodes and edges"),
        ("9 3 / 0 1 / 1 2 / 2 3", "counts the nodes and edges"),
        ("3 4 / 0 1 / 1 2 / 2 3", "counts the nodes and edges"),
        ("3 2 / 0 1 / 1 0 / 1 2 / 2 1", "counts the nodes and edges"),
        ("4 4 2 / 1 2 0.5 / 3 4 2", "counts the nodes and edges"),
        ("4 3 / 0 1 0.5 / 1 2 1 / 2 3 2", "counts above the edges"),
        ("4 / 0 1 / 1 2 / 2 3", "counts above the edges"),
        ("0 1 1 / 1 0 0 / 1 0 0", "dense matrix"),
        ("0 0.5 2 / 0.5 0 3 / 2 3 0", "dense matrix"),
        ("0,1,0,1 / 1,0,1,0 / 0,1,0,1 / 1,0,1,0", "dense matrix"),
        (",a,b,c / a,0,1,1 / b,1,0,0 / c,1,0,0", "dense matrix"),
        (",0,1,2,3 / 0,0,1,0,1 / 1,1,0,1,0 / 2,0,1,0,1 / 3,1,0,1,0", "dense matrix"),
        (" / ".join(["0 1 " * 60] * 120), "dense matrix"),
        ("0 1 2 / 1 2 0", "2 x E table"),
        ("0 1 2 3 4 / 1 2 3 4 0", "2 x E table"),
        (",0,1,2,3,4 / 0,0,1,2,3,4 / 1,1,2,3,4,0", "2 x E table"),
        ("0 1 2 / 1 2 / 2", "adjacency list.*read_adjlist"),
        ("#a.py / # GMT Mon Jan  1 / # / 0 1 2 / 1 2 3 / 2 3 1 / 3 1 2", "read_adjlist"),
        ("4 4 / 2 3 4 / 1 / 1 4 / 1 3", r"\.graph if it is METIS"),
        ("head,relation,tail / ant,eats,bee / cat,eats,ant", "which columns hold the ids"),
        ("source,target,cost / 0,1,$5 / 1,2,$6", "line 2 .*not a plain"),
        ("user,item / ann,pen / bob,pen", "names the columns"),
        ("source,target / ant,bee / ,cat", "line 3 .*missing value"),
        ("source,target / ant,bee / cat,#N/A", "line 3 .*missing value"),
        ("source,target / 0,1 / source,target / 1,2", "line 3 .*a header"),
    ],
    ids=lambda text: text[:40],
)
def test_doubtful_tables_are_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(lines(text), relabel=True)


@pytest.mark.parametrize(
    "text",
    [
        "0 1 1 / 1 2 2 / 2 3 3",
        "source,target,weight / 0,1,1 / 1,2,2 / 2,3,3",
        "a,b,weight,time / 0,1,1,0 / 1,2,2,1 / 2,3,3,2",
    ],
)
def test_a_path_is_no_row_counter(read, text):
    assert edges(read(lines(text))) == [(0, 1, 1), (1, 2, 2), (2, 3, 3)]


def test_names_for_the_columns_settle_a_doubt(read):
    assert (4, 3, 1) in edges(read(lines("source target / 4 3 / 0 1 / 1 2 / 2 3")))
    assert len(edges(read(lines("#4 3 / 0 1 / 1 2 / 2 3")))) == 3


def test_an_adjacency_list_is_known_by_its_name(read):
    with pytest.raises(ValueError, match="read_adjlist"):
        read(lines("5 1 2 / 1 2 3 / 2 3 1 / 3 1 2"), "a.adjlist")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("ant bee 2 / bee cat 3", ["ant", "bee", "cat"]),
        ("ant bee 2,0 / bee cat 3,0", ["ant", "bee", "cat"]),
        ("ant bee {'weight': 2} / bee o'cat {'weight': 3}", ["ant", "bee", "o'cat"]),
        ("from,to,weight / La Paz, Lima ,2 / Lima,São Paulo,3", ["La Paz", "Lima", "São Paulo"]),
        ("Doe, J\tPoe, E\t2 / Poe, E\tRoe, R\t3", ["Doe, J", "Poe, E", "Roe, R"]),
        ('"a;b";"c / d";2 / "c / d";e;3', ["a;b", "c\nd", "e"]),
        ("1.1.1.1,1.1.1.2,2 / 1.1.1.2,3M Co,3", ["1.1.1.1", "1.1.1.2", "3M Co"]),
        ("-5 10 2 / 10 1000000000000000000000 3", [-5, 10, 10**21]),
    ],
)
def test_names_for_nodes(read, text, names):
    graph, ids = read(lines(text), relabel=True, return_ids=True)
    assert edges(graph) == [(0, 1, 2), (1, 2, 3)] and ids.tolist() == names
    with pytest.raises(ValueError, match="relabel=True"):
        read(lines(text))


def test_a_first_row_of_names_is_an_edge_if_they_recur(read):
    assert edges(read(lines("ant bee / bee cat"), relabel=True)) == [(0, 1, 1), (1, 2, 1)]


def test_names_may_begin_below_many_numbers(read):
    _, ids = read("1 02\n" * 200 + "a b\nc 1\n", relabel=True, return_ids=True)
    assert ids.tolist() == ["02", "1", "a", "b", "c"]


def test_the_ids_of_each_format(read):
    def ids(content, *name, **options):
        found = read(content, *name, return_ids=True, **options)[1]
        return [side.tolist() for side in found] if isinstance(found, tuple) else found.tolist()

    assert ids("1 3\n") == [0, 1, 2, 3]
    assert ids("7 3\n", relabel=True) == [3, 7]
    assert ids("% bip\n1 8\n5 9\n", relabel=True) == [[8, 9], [1, 5]]
    assert ids(lines(f"{PATTERN} / 2 2 1 / 1 2")) == [1, 2]
    assert ids(lines(f"{PATTERN} / 1 2 1 / 1 2")) == [[1], [1, 2]]
    assert ids(lines("2 1 / 2 / 1"), "a.graph") == [1, 2]
    np.savez(archive := io.BytesIO(), edge_index=[[4], [2]], num_nodes=5)
    assert ids(archive.getvalue()) == [0, 1, 2, 3, 4]
    assert ids(archive.getvalue(), relabel=True) == [2, 4]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pattern general / %4 4 2 / 1 2 / 4 3", [(1, 0, 1), (2, 3, 1)]),
        ("pattern symmetric / % 4 4 1 / 2 1", [(0, 1, 1), (1, 0, 1)]),
        ("integer general / %4 4 2 / 1 2 1 / 4 3 5", [(1, 0, 1), (2, 3, 5)]),
        ("integer general / % 9 9 2 / 4 4 1 / 4 3 5", [(2, 3, 5)]),
    ],
)
def test_a_matrix_size_in_a_comment(read, text, expected):
    graph = read(lines(f"%MatrixMarket matrix coordinate {text}"))
    assert graph.shape == (4, 4) and edges(graph) == expected


@pytest.mark.parametrize(
    ("text", "nodes", "pairs"),
    [
        ("4 4 / 2 3 4 / 1 / 1 4 / 1 3", 4, [(0, 1, 1), (0, 2, 1), (0, 3, 1), (2, 3, 1)]),
        ("3 3 / 2 3 / 1 3 / 1 2", 3, [(0, 1, 1), (0, 2, 1), (1, 2, 1)]),
        ("% a remark / 4 1 /  / 3 / % another / 2", 4, [(1, 2, 1)]),
        ("3 2 001 / 2 5 / 1 5 3 0.5 / 2 0.5", 3, [(0, 1, 5), (1, 2, 0.5)]),
        ("2 1 10 / 7 2 / 8 1", 2, [(0, 1, 1)]),
        ("2 1 111 2 / 9 7 7 2 4 / 9 8 8 1 4", 2, [(0, 1, 4)]),
    ],
)
def test_metis(read, text, nodes, pairs):
    for name, content in (
        ("a.graph", lines(text)),
        ("A.GRAPH.gz", gzip.compress(lines(text).encode())),
    ):
        graph = read(content, name)
        assert graph.shape == (nodes, nodes)
        assert edges(graph) == sorted(pairs + [(b, a, weight) for a, b, weight in pairs])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("4 4 / 2 4 / 1 3", "4 edges need 8 neighbours, but 4"),
        ("2 1 / 2 / 1 / 1", "line 4 .*does not fit"),
        ("2 1 1 / 2 5 / 1", "line 3 .*does not fit"),
        ("2 1 / 2 / x", "line 3 .*expected numbers"),
        ("2 1 / 1 / 0", "node 2 lists"),
        ("3 1 / 2 / 3", "nodes 1 and 2 do not list each other"),
        ("2 1 1 / 2 5 / 1 6", "do not list each other alike"),
    ],
)
def test_metis_refusals(read, text, message):
    with pytest.raises(ValueError, match=f"METIS.*{message}"):
        read(lines(text), "a.graph")


@pytest.mark.parametrize("text", ["2 0 / 0 3", "source,target / 2,0 / 0,3"])
def test_an_edge_list_may_be_named_like_metis(read, text):
    assert edges(read(lines(text), "a.graph")) == PAIRS
