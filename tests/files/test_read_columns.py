"""`columns=`, and the files that are misread by taking their first two columns as they come."""

import io

import numpy as np
import pytest
import scipy.sparse
import torch
from file_cases import edges, lines

import gcnkern

STRING = "protein1 protein2 neighborhood combined_score / 9606.A 9606.B 0 173 / 9606.B 9606.C 45 9"


@pytest.fixture
def named(read):
    """The edges of a file with `relabel`, between its own ids."""

    def named(text, **options):
        graph, ids = read(lines(text), relabel=True, return_ids=True, **options)
        return [(ids[sender], ids[receiver], weight) for sender, receiver, weight in edges(graph)]

    return named


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 likes 2 / 3 likes 4", [(1, 2, 1), (3, 4, 1)]),
        ("6 pp 7 / 8 pp 9", [(6, 7, 1), (8, 9, 1)]),
        ("6\tpp\t7 / 8\tpd\t7", [(6, 7, 1), (8, 7, 1)]),
        ("1 likes 2", [(1, 2, 1)]),
        ("1,likes,b / 3,hates,d", [("1", "b", 1), ("3", "d", 1)]),
        ("a likes 2 / b likes 4", [("a", "2", 1), ("b", "4", 1)]),
        ("a likes b / c likes d", [("a", "b", 1), ("c", "d", 1)]),
        ("h,r,t / 1,7,2 / 3,7,4", [(1, 2, 1), (3, 4, 1)]),
        ("subject,predicate,object / 1,likes,2", [(1, 2, 1)]),
    ],
)
def test_triples_need_columns(named, text, expected):
    with pytest.raises(ValueError, match="line 1 .*columns="):
        named(text)
    assert named(text, columns=(0, 2)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "0 1 0 / 1 5 0 / 7 2 3 / 5 1 8",
        "0 1 1082040961 / 1 5 1082040961",
        "0 1 5 6 / 1 2 7 8",
        "user,item,shop / 0,1,5 / 1,2,7",
    ],
)
def test_columns_settle_what_the_third_is(read, text):
    with pytest.raises(ValueError, match="line 1 .*columns="):
        read(lines(text))
    assert "unweighted" in repr(read(lines(text), columns=(0, 1)))
    assert ", weighted" in repr(read(lines(text), columns=(0, 1, 2)))


@pytest.mark.parametrize(
    "text", [STRING, "#" + STRING, STRING.replace(" ", ",").replace(",/,", " / ")]
)
@pytest.mark.parametrize(
    "columns",
    [("protein1", "protein2", "combined_score"), ["protein1", 1, np.int64(3)]],
)
def test_columns_by_name(named, text, columns):
    assert named(text, columns=columns) == [("9606.A", "9606.B", 173), ("9606.B", "9606.C", 9)]


def test_columns_by_position(named, read):
    with pytest.raises(ValueError, match="columns="):
        named(STRING)
    assert named(STRING, columns=(1, 0, 3)) == [("9606.B", "9606.A", 173), ("9606.C", "9606.B", 9)]
    assert edges(read("source,target\n0,1\n", columns=(1, 0))) == [(1, 0, 1)]


def test_columns_name_a_header_that_looks_like_an_edge(named):
    assert named("0,1 / 5,6", columns=("0", "1")) == [(5, 6, 1)]
    assert named("user,item / ann,pen", columns=("user", "item")) == [("ann", "pen", 1)]
    with pytest.raises(ValueError, match="line 1 .*names the columns"):
        named("user,item / ann,pen", columns=(0, 1))


@pytest.mark.parametrize(
    "columns",
    [(0,), (0, 1, 2, 3), "ab", {0, 1}, (0, 0), ("a", 0), (0, 4), (-1, 0), ("a", "z"), ("a", "c")],
)
def test_columns_that_pick_no_edge(read, columns):
    with pytest.raises(ValueError, match="columns.* must"):
        read("a,b,c,c\n0,1,2,3\n", columns=columns)


def test_columns_are_for_text_edge_lists(read):
    np.savez(archive := io.BytesIO(), edge_index=[[0], [1]])
    for content in (archive.getvalue(), "%%MatrixMarket matrix array real general\n1 1\n1\n"):
        with pytest.raises(ValueError, match="columns applies to"):
            read(content, columns=(1, 0))


def test_a_gap_between_spaces_does_not_shift_a_column(read):
    with pytest.raises(ValueError, match="line 3 .*expected 5 cells"):
        read(lines("source target note weight time / 0 1 x 2 9 / 1 2  3 9"))


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("from,to / id,id / a,b / b,c", 2),
        ("from,to / name,name / a,b / b,c", 2),
        ("from,to / int64,int64 / 1,2 / 2,3", 2),
        ("source,target / a,b / source,target / b,c", 3),
        ("source,target / a,b / From,To / b,c", 3),
        ("source,target / a,b / \ufeffsource,target / b,c", 3),
        ("source,target,weight / a,b,1 / source,target,weight / b,c,2", 3),
        ("u,v,note / a,b,x / u,v,note / b,c,y", 3),
        ("a,b / b,c / source,target / c,d", 3),
    ],
)
def test_a_second_header_is_no_edge(named, text, line):
    with pytest.raises(ValueError, match=f"line {line} "):
        named(text)


def test_nodes_may_be_named_like_columns(named):
    assert len(named("source,target / source,a / a,target")) == 2
    assert named("u,v / start,end", columns=("u", "v")) == [("start", "end", 1)]
    with pytest.raises(ValueError, match="line 3 .*header"):
        named("u,v / a,b / u,v", columns=("u", "v"))


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("source,target / a,b / #ml,b", 3),
        ('source,target / a,b / "#ml",b', 3),
        ("source,target / a,b / %20x,b", 3),
        ("source,target / 1,2 / #ml,2", 3),
        ("#ml,b / a,b / b,c", 1),
        ("a b / b c / #1 c", 3),
        ("a b / b #ml", 2),
        ("a,b / b,c # first", 2),
    ],
)
def test_a_name_is_not_taken_for_a_comment(named, text, line):
    with pytest.raises(ValueError, match=f"line {line} "):
        named(text)


def test_comments_stand_among_names(named):
    text = "#title,here / source,target / # a remark, really / C#,Room #5 / #### / #x"
    assert named(text) == [("C#", "Room #5", 1)]
    assert named("#version 2 / 1 2 / #3 4") == [(1, 2, 1)]


@pytest.mark.parametrize("rows", [0, 30_000])
@pytest.mark.parametrize(
    "pair", [("007", "7"), ("+7", "7"), ("1.10", "1.1"), ("1e3", "1000"), ("1_0", "10")]
)
def test_what_is_no_integer_is_a_name(named, pair, rows):
    text = "source,target / " + "21,22 / " * rows + ",".join(pair)
    assert (*pair, 1) in named(text, columns=(0, 1))
    assert rows or named(text) == [(*pair, 1)]


def test_whole_floats_are_integers_unless_that_merges_nodes(named):
    assert named("10.0 9.0 / 9.0 1e+05") == [(9, 10**5, 1), (10, 9, 1)]
    with pytest.raises(ValueError, match=r"line 2 .*'1\.0' may or may not be '1'"):
        named("1 2 / 2 1.0")
    with pytest.raises(ValueError, match="line 2 .*thousands"):
        named("1\t2 / 1,203\t2")


@pytest.mark.parametrize("relabel", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "0 1 # first / 1 2",
        '0 1 / 1 2\t#a 5" disk',
        "0,1 # first, of two / 1,2",
        "0\t1\t# first / 1\t2",
        "0;1;1,0 # first / 1;2;1",
        "source target # the ends / 0 1 / 1 2 # 3",
        'source,target,note / 0,1,"a # b" / 1,2,c',
    ],
)
def test_a_comment_after_an_edge(read, text, relabel):
    assert edges(read(lines(text), relabel=relabel)) == [(0, 1, 1), (1, 2, 1)]


@pytest.mark.parametrize(
    "text",
    [
        "Source,Target,Type / 0,1,Undirected / 1,2,Directed",
        "Source,Target,Type / 0,1,Undirected / 1,0,Undirected / 1,2,",
        "Source;Target;Kind;Weight / 1;2;directed;1 / 0;1;UNDIRECTED;1",
        "source,target,directed / 0,1,False / 1,2,True",
        "source,target,is_undirected / 0,1,1 / 1,2,0",
    ],
)
@pytest.mark.parametrize("columns", [None, (0, 1)])
def test_a_column_that_says_undirected(read, text, columns):
    assert edges(read(lines(text), columns=columns)) == [(0, 1, 1), (1, 0, 1), (1, 2, 1)]


def test_undirected_rows_among_others(read):
    text = "Source,Target,Type\n" + "0,1,Directed\n" * 200 + "1,0,Undirected\n2,2,Undirected\n"
    assert edges(read(text)) == [(0, 1, 201), (1, 0, 1), (2, 2, 1)]
    with pytest.raises(ValueError, match="line [23] .*unequal"):
        read(lines("Source,Target,Type,Weight / 0,1,Undirected,1 / 1,0,Undirected,2"))


@pytest.mark.parametrize(
    "text",
    [
        "<?xml version='1.0' encoding='utf-8'?> / <graphml> / </graphml>",
        '\ufeff<graphml xmlns="x"> / <edge source="0" target="1"/>',
        "# Blender / o Cube / v 0.0 1.0 -1.0 / v 1 0 0 / v 0 0 1 / f 1 2 3",
        "ply / format ascii 1.0",
        "OFF / 3 1 0",
        "graph [ /   node [ /     id 0 /   ] / ]",
        "digraph G { / a -> b / }",
        "*Vertices 2 / *Edges / 1 2",
        '{"nodes": [], "links": []}',
    ],
)
def test_other_formats_are_named_as_such(named, text):
    with pytest.raises(ValueError, match="does not read this format"):
        named(text)


def test_a_saved_graph_is_another_format(read):
    torch.save(gcnkern.Graph.from_edge_index(torch.tensor([[0], [1]])), file := io.BytesIO())
    with pytest.raises(ValueError, match="does not read this format.*torch.save"):
        read(file.getvalue())


def test_the_adjacency_arrays_of_a_benchmark_archive(read):
    matrix = scipy.sparse.csr_array([[0, 2.0, 0], [0, 0, 3], [0, 0, 0]])
    arrays = {
        f"adj_{name}": getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")
    }
    np.savez(file := io.BytesIO(), **arrays, attr_data=[1.0], idx_to_node=np.array({0: "a"}))
    assert edges(read(file.getvalue())) == [(1, 0, 2), (2, 1, 3)]
    np.savez(file := io.BytesIO(), **arrays | {"adj_indices": [1, 3]})
    with pytest.raises(ValueError, match="adj_indices holds 3"):
        read(file.getvalue())


def test_headers_above_names(named):
    assert named("0,1 / ant,bee") == [("ant", "bee", 1)]
    assert named("#node1 node2 score / ant bee 0.5") == [("ant", "bee", 0.5)]
    assert named("source target colour weight / ant bee #ff0000 2") == [("ant", "bee", 2)]


@pytest.mark.parametrize("text", ["id,a,b / 0,5.0,6.0", "% sym / a,b,weight / 0,1,0,5"])
def test_a_header_does_not_hide_a_surplus_column(named, text):
    with pytest.raises(ValueError, match="columns=|found 4"):
        named(text)


def test_a_first_row_with_a_gap_is_no_header(named):
    for text in (",0,1 / ,1,2", "ann,bob,nan / cat,dan,0.5"):
        with pytest.raises(ValueError, match="line 1 "):
            named(text)
