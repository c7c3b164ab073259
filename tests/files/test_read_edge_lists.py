import gzip
import pickle

import numpy as np
import pytest
import torch
from file_cases import edges

import gcnkern

PLAIN = [(0, 1, 1), (1, 2, 1), (3, 1, 1)]
WEIGHTED = [(0, 1, 0.5), (1, 2, -1.25), (3, 1, 3)]


@pytest.mark.parametrize(
    "content",
    [
        "0 1\n1 2\n3 1",
        "  0   1\n\n1\t2 \n   \n# a remark\n3 1\n",
        "0\t\t1\n1\t\t2\n3\t\t1\n",
        "0,1\r1,2\r3,1\r",
        "# Directed graph (each unordered pair of nodes is saved once): a.txt\n"
        "# Nodes: 4 Edges: 3\n# FromNodeId\tToNodeId\n0\t1\n1\t2\n3\t1\n",
        "\ufeff0,1\r\n1,2\r\n3,1\r\n",
        "node_1,node_2\n0,1\n1,2\n3,1\n",
        ",a,b\n0,0,1\n1,1,2\n2,3,1\n",
        "to,from\n1,0\n2,1\n1,3\n",
        "source target time\n0 1 1082040961\n1 2 1082155839\n3 1 1082414391\n",
        "# src dst timestamp\n0 1 5\n1 2 6\n3 1 7\n",
        "0.0,1.0\n1.0,2.0\n3.0,1.0\n",
        "0.000000000000000000e+00 1.000000000000000000e+00\n1e0 2.0\n3 1\n",
        gzip.compress(b"0 1\n1 2\n3 1\n"),
    ],
)
def test_unweighted_spellings(read, content):
    graph = read(content)
    assert graph.shape == (4, 4) and edges(graph) == PLAIN
    assert "unweighted" in repr(graph)


@pytest.mark.parametrize(
    "content",
    [
        "0 1 0.5\n1 2 -1.25\n3 1 3\n",
        "0, 1, 5e-1\n1, 2, -1.25\n3, 1, +3\n",
        "0,1,.5,,\n1,2,-1.25,,\n,,,,\n3,1,3,,\n",
        '"Source","Target","Weight"\r\n"0","1","0.5"\r\n"1","2","-1.25"\r\n"3","1","3"\r\n',
        "\ufeffVon;Nach;Gewicht;\r\n0;1;0,5;\r\n1;2;-1,25;\r\n3;1;3;\r\n;;;\r\n",
        "sep=;\n0;1;0.5\n1;2;-1.25\n3;1;3\n",
        '0,1,"0,5"\n1,2,"-1,25"\n3,1,3\n',
        "0\t1\t0,5\n1\t2\t-1,25\n3\t1\t3\n",
        "0 1 0,5\n1 2 -1,25\n3 1 3\n",
        "From node\tTo node\tNote\tCost\n0\t1\ta b\t0.5\n1\t2\t\t-1.25\n3\t1\té\t3\n",
        "Source,Target,Type,Id,Label,Weight\n0,1,Directed,0,,0.5\n1,2,Directed,1,,-1.25\n"
        '3,1,Directed,2,"a, b",3\n',
        "weight,target,source\n0.5,1,0\n-1.25,2,1\n3,1,3\n",
        "% asym signed\n% 3 4 4\n0 1 0.5 100\n1 2\t-1.25 101\n3 1 3\n",
        "0,1,0.5,1289241911.7\n1,2,-1.25,1289241941\n3,1,3,1289243140\n",
    ],
)
def test_weighted_spellings(read, content):
    assert edges(read(content)) == WEIGHTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no edges"),
        ("source,target\n", "no edges"),
        ("0\n1\n", "line 1 .*two ids"),
        ("# c\n0 1\n1 2 3\n", "line 3 .*expected 2 cells, found 3"),
        ("0,1,2\n1,2,\n", "line 2 .*expected 3 cells, found 2"),
        ("0\t1\t2\n1\t\t2\n", "line 2 .*'' is not an integer id"),
        ("0 1\n1.5 2\n", r"line 2 .*'1\.5' is not an integer id"),
        ("alice bob\nbob carol\n", "line 2 .*'bob' is not an integer id"),
        ("x,1\n1,2\n", "line 1 .*'x' is not an integer id"),
        ("0,1\n#N/A,2\n", "line 2 .*'#N/A' is not an integer id"),
        ("0,1\n#REF!,#REF!\n", "line 2 .*'#REF!' is not an integer id"),
        ("0 1 1\n1 2 nan\n", "line 2 .*'nan' is not a plain, finite number"),
        ("0 1 1e999\n", "'1e999' is not a plain, finite number"),
        ("0 1 1\xa0234\n", "not a plain, finite number"),
        ("0;1;1,234\n1;2;5\n", "line 1 .*'1,234' is ambiguous"),
        ("0;1;1.234\n1;2;5\n", r"line 1 .*'1\.234' is ambiguous"),
        ("0;1;0,5\n1;2;1.234\n", r"line 2 .*'1\.234' is ambiguous"),
        ("0;1;0,5\n1;2;1.25\n", "line 2 .*one decimal mark"),
        ("5;1\n1.000;2\n", r"line 2 .*'1\.000'"),
        ("0,1,0,5\n1,2,1,25\n", "found 4 cells"),
        ("a,b,weight\n0,1,0,5\n", "line 2 .*expected 3 cells, found 4"),
        ("0 1 1082040961\n1 2 1082155839\n", "Unix times.*columns="),
        ("from,to,created\n0,1,1082040961\n", "Unix times"),
        ("a,b,cost,length\n0,1,2,3\n", "'cost', 'length'"),
        ("id,a,b\n0,1,2\n", "which columns hold the ids"),
        ("My graph,\na,b\n0,1\n", "line 1 .*title"),
        ('a,b,note\n0,1,"open\n1,2,x\n', "line 2 .*quotes"),
        ("1.23457E+11,1\n", "rounded"),
        ("9007199254740993.0 1\n", "rounded"),
        ("0 -1\n", "-1 is negative.*relabel"),
        ("% sym weighted\n1 2 1\n2 1 3\n", "unequal"),
        ("0 1\n".encode("utf-16"), "UTF-8"),
        (gzip.compress(b"0 1\n" * 50)[:-9], "damaged"),
        (pickle.dumps([(0, 1)]), "pickle"),
        (b"BZh91AY&SY", "unpack"),
    ],
)
def test_refusals_name_the_file_and_the_cause(read, content, message):
    with pytest.raises(ValueError, match=rf"graph\.txt: .*{message}"):
        read(content)


def test_the_first_column_sends_and_duplicates_add(read, device):
    graph = read("0 1\n0 1\n").to(device)
    assert gcnkern.spmm(graph, torch.tensor([[1.0], [10.0]], device=device)).tolist() == [[0], [2]]
    assert "edges=2" in repr(graph)


def test_a_named_weight_is_taken_whatever_its_size(read):
    assert edges(read("a b weight\n0 1 1082040961\n")) == [(0, 1, 1082040961)]


@pytest.mark.parametrize(
    "content",
    [
        "% sym unweighted\n% 3 3 3\n1 2\n3 2\n3 3\n",
        "# Undirected graph: a.txt\n1\t2\n3\t2\n3\t3\n",
        "# Undirected graph: a.txt\n1\t2\n2\t1\n3\t2\n3\t3\n",
    ],
)
def test_undirected_headers_give_each_direction_once(read, content):
    graph = read(content)
    assert graph.shape == (4, 4)
    assert edges(graph) == [(1, 2, 1), (2, 1, 1), (2, 3, 1), (3, 2, 1), (3, 3, 1)]


def test_each_line_of_a_konect_multigraph_counts(read):
    assert edges(read("% sym positive\n1 2 1 100\n2 1 2 160\n")) == [(1, 2, 3), (2, 1, 3)]


def test_the_sides_of_a_bipartite_graph_stay_apart(read):
    content = "% bip unweighted\n1 1\n3 1\n5 2\n"
    assert read(content).shape == (3, 6)
    assert read(content, relabel=True).to_scipy().toarray().tolist() == [[1, 1, 0], [0, 0, 1]]


def test_sparse_ids_need_relabel(read):
    assert read("0 200\n").shape == (201, 201)
    with pytest.raises(ValueError, match=r"201.*relabel=True \(--relabel\)"):
        read("0 201\n")
    assert edges(read("201 -7\n", relabel=True)) == [(1, 0, 1)]
    assert edges(read("1e+05 99999\n", relabel=True)) == [(1, 0, 1)]


@pytest.mark.parametrize("base", [2**53, 2**63 - 2, 10**21])
def test_large_ids_stay_distinct(read, base):
    content = f"{base + 1} {base} 0.5\n{base} {base + 2} 2\n"
    assert edges(read(content, relabel=True)) == [(0, 2, 2), (1, 0, 0.5)]
    with pytest.raises(ValueError, match=f"{base + 2}.*relabel"):
        read(content)


def test_path_errors(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        gcnkern.read_graph(tmp_path / "absent")
    with pytest.raises(TypeError, match="path must be"):
        gcnkern.read_graph(3)


def test_cora_citations_match_the_planetoid_degrees(data_folder):
    path = data_folder / "raw" / "cora.cites"
    with pytest.raises(ValueError, match="--relabel"):
        gcnkern.read_graph(path)
    cites = gcnkern.read_graph(path, relabel=True).to_scipy()
    planetoid = gcnkern.read_graph(data_folder / "cora.npz").to_scipy()
    assert cites.nnz == 5429
    assert sorted(np.diff((cites + cites.T).tocsr().indptr)) == sorted(np.diff(planetoid.indptr))
