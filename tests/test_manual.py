"""Holds the README and docs/ to the code: their programs run, and their commands and links exist.

The Python blocks of a page are one program, which starts in an empty folder.
"""

import argparse
import ast
import functools
import importlib.util
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from layer_cases import adjacency, assert_close, dense_adjacency, loopless_edges, messy_edges

import gcnkern

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)
SETTING = re.compile(r"(\w+)=")

every_page = pytest.mark.parametrize("page", PAGES)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    """The number of lines before each block, and its lines."""
    text = read(page)
    return [
        (text.count("\n", 0, match.start(3)), re.sub(f"(?m)^{match[1]}", "", match[3]))
        for match in BLOCK.finditer(text)
        if match[2] == language
    ]


def prose(page):
    return BLOCK.sub("", read(page))


# Programs


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a page as a script with the page's own line numbers, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    # In place of torchrun, which would tell each process its rank.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    alone = functools.partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "init_process_group", alone)

    def run_page(page):
        program = ""
        for line, code in blocks(page, "python"):
            program += "\n" * (line - program.count("\n")) + code
        if re.search(r"torch_geometric|gcnkern\.pyg", program):
            pytest.importorskip("torch_geometric")
        script = tmp_path / f"{Path(page).name}.py"
        script.write_text(program, encoding="utf-8")
        return runpy.run_path(str(script), run_name="__main__")

    yield run_page
    if dist.is_initialized():
        dist.destroy_process_group()


RUN_BELOW = {"docs/serving.md", "docs/tutorial.md"}  # too slow to run twice


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page not in RUN_BELOW]
)
def test_the_python_blocks_run(run, page):
    run(page)


def is_program(text):
    """Signatures and printed output are at most expressions."""
    try:
        return not all(isinstance(statement, ast.Expr) for statement in ast.parse(text).body)
    except SyntaxError:
        return False


@every_page
def test_no_program_passes_for_something_else(page):
    languages = {match[2] for match in BLOCK.finditer(read(page))}
    assert languages <= {"python", "sh", "text", "cpp"}
    assert [code for _, code in blocks(page, "text") if is_program(code)] == []


# Commands


class Accepted(BaseException):
    """Stops a program as soon as it has read its options."""


def check_command(line, monkeypatch):
    # Brackets mark an optional argument, and parentheses a subshell.
    for command in re.sub(r"[][()]", "", line).split("&&"):
        words = shlex.split(command, comments=True)
        while words and SETTING.match(words[0]):
            del words[0]
        program = Path(words[0]).name if words else ""
        if program == "make":
            check_make(words[1:], monkeypatch)
        elif program == "torchrun":
            script = next(place for place, word in enumerate(words) if word.endswith(".py"))
            check_python(words[script:], monkeypatch)
        elif program in ("python", "python3"):
            check_python(words[1:], monkeypatch)


def check_make(arguments, monkeypatch):
    for setting in filter(None, map(SETTING.match, arguments)):
        assert re.search(rf"\$\({setting[1]}\b", read("Makefile")), f"{setting[1]} is unused"
    for inherited in ("MAKEFLAGS", "ARGS"):  # from the make that runs these tests
        monkeypatch.delenv(inherited, raising=False)
    dry_run = ["make", "--dry-run", "--always-make", "--silent", *arguments]
    result = subprocess.run(dry_run, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout, result.stderr
    for line in result.stdout.splitlines():
        if re.match(r'\S*python3?"? -m (bench|gcnkern|pytest)', line):
            check_command(line, monkeypatch)


def check_python(arguments, monkeypatch):
    is_module = arguments[0] == "-m"
    name, *options = arguments[is_module:]
    if name == "pytest":
        paths = [option.partition("::")[0] for option in options if option.startswith("tests")]
        assert [path for path in paths if not (ROOT / path).exists()] == []
    if is_module and not (ROOT / name.partition(".")[0] / "__init__.py").exists():
        assert name == "build" or importlib.util.find_spec(name)  # the manual installs that one
        return

    def parse_and_stop(parser, *_):
        assert parser.parse_known_args(options)[1] == []
        raise Accepted

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises(Accepted):
        if is_module:
            runpy.run_module(name, run_name="__main__")
        else:
            monkeypatch.syspath_prepend((ROOT / name).parent)
            runpy.run_path(str(ROOT / name), run_name="__main__")


@every_page
@pytest.mark.filterwarnings("ignore:.*found in sys.modules")  # other tests import these programs
def test_commands_exist_and_take_their_options(page, monkeypatch):
    lines = "".join(code for _, code in blocks(page, "sh")).replace("\\\n", "").splitlines()
    quoted = re.findall(r"`((?:\w+=\S+ )*(?:make|python|torchrun) [^`]+)`", prose(page))
    for line in lines + quoted:
        check_command(line, monkeypatch)


@pytest.mark.parametrize(
    "line",
    [
        "make tests",
        "make test ARG=-x",
        "make test ARGS=tests/nowhere",
        "make bench ARGS=--fast",
        "python -m bench.nothing",
        "GCNKERN_DATA=folder python examples/citation.py --layers gat",
        "torchrun --nproc-per-node 2 examples/nothing.py",
    ],
)
def test_a_wrong_command_is_noticed(line, monkeypatch):
    with pytest.raises((AssertionError, ImportError, FileNotFoundError, SystemExit)):
        check_command(line, monkeypatch)


# Links


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub("`[^`]*`", "", prose(page))):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / (file or Path(page).name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


# What single pages promise


def test_the_api_page_names_all_that_is_public():
    page = read("docs/api.md")
    assert [name for name in gcnkern.__all__ if not re.search(rf"\b{name}\b", page)] == []


def test_the_api_pages_attention_has_the_shapes_in_its_comments(run):
    names = run("docs/api.md")
    assert (names["gates"].shape, names["strongest"].shape) == ((4,), (3, 16))


def test_each_level_of_the_multiscale_network_is_smaller(run):
    names = run("docs/multiscale.md")
    assert 16 <= names["last"].shape[0] < names["middle"].shape[0] < 64


def test_the_tutorial_finds_what_it_says(run, tmp_path):
    """To renew the page's plots, give pytest a --basetemp and copy them from there."""
    names = run("docs/tutorial.md")
    shown = re.findall(r"!\[.*\]\((.*)\)", read("docs/tutorial.md"))
    assert sorted(shown) == sorted(path.name for path in tmp_path.glob("*.png"))
    errors = [(filtered - names["exact"]).norm() for filtered in names["spread"].values()]
    assert errors == sorted(errors, reverse=True) and errors[-1] < 1e-2
    assert (names["after"] == names["sides"]).sum() >= 32

    def layers(report):
        return [line.split() for line in report.splitlines() if "GATConv" in line]

    small, large = (layers(text) for _, text in blocks("docs/tutorial.md", "text")[-2:])
    assert [row[2] for row in small + large] == ["no", "no", "yes", "yes"]
    assert (layers(names["small_report"]), layers(names["large_report"])) == (small, large)


SERVER = """
import sys, onnxruntime, pytest, torch, torch._inductor
x, edge_index, expected = torch.load("request.pt")
torch.load("state.pt")
session = onnxruntime.InferenceSession("model.onnx")
session.run(None, {"x": x.numpy(), "edge_index": edge_index.numpy()})
forms = [
    lambda: torch.export.load("program.pt2").module(),
    lambda: torch._inductor.aoti_load_package("compiled.pt2"),
    lambda: torch.jit.load("trace.pt"),
]
for load in forms:
    with pytest.raises(RuntimeError):
        load()(x, edge_index)
assert "gcnkern" not in sys.modules
pickled = torch.load("pickle.pt", weights_only=False)
assert "gcnkern" in sys.modules
for served in (pickled, *(load() for load in forms)):
    torch.testing.assert_close(served(x, edge_index), expected)
"""


def test_each_saved_form_needs_what_the_serving_page_says(run, monkeypatch):
    pytest.importorskip("onnxruntime")
    names = run("docs/serving.md")
    model = names["model"]
    torch.save([names[name] for name in ("x", "edge_index", "expected")], "request.pt")
    torch.save(model.state_dict(), "state.pt")
    torch.save(model, "pickle.pt")
    torch.jit.trace(model, names["example"]).save("trace.pt")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    subprocess.run([sys.executable, "-c", SERVER], check=True)


@pytest.fixture
def recipes(run):
    return run("docs/dgl-and-pygcn.md")


@pytest.fixture
def state():
    return {"weight": torch.randn(4, 3), "bias": torch.randn(3)}


def undirected_edges():
    edges = loopless_edges(nodes=8)
    return torch.cat([edges, edges.flip(0)], 1)


@pytest.mark.parametrize(
    "norm, sender_power, receiver_power", [("both", -0.5, -0.5), ("left", -1, 0), ("right", 0, -1)]
)
def test_dgl_graph_conv(recipes, state, norm, sender_power, receiver_power):
    x, edges = torch.randn(9, 4), messy_edges()
    own = torch.rand(edges.shape[1])
    counts = dense_adjacency(edges, None, 9)
    sent, received = counts.sum(0).clamp(min=1), counts.sum(1, keepdim=True).clamp(min=1)
    matrix = received**receiver_power * dense_adjacency(edges, own, 9) * sent**sender_power
    out = recipes["from_graph_conv"](state)(
        x, edges, own * recipes["graph_conv_factors"](edges, norm)
    )
    assert_close(out, matrix @ x @ state["weight"] + state["bias"])


def test_a_default_layer_is_graph_conv_with_self_loops(recipes, state):
    x, edges = torch.randn(9, 4), undirected_edges()
    looped = torch.cat([edges, torch.arange(9).expand(2, 9)], 1)
    converted, default = recipes["from_graph_conv"](state), gcnkern.GCNConv(4, 3)
    default.load_state_dict(converted.state_dict())
    assert_close(default(x, edges), converted(x, looped, recipes["graph_conv_factors"](looped)))


@pytest.mark.parametrize("lambda_max", [None, 1.7])
def test_dgl_cheb_conv(recipes, lambda_max):
    x, edges, linear = torch.randn(9, 4), undirected_edges(), torch.nn.Linear(3 * 4, 5)
    counts, identity = dense_adjacency(edges, None, 9), torch.eye(9)
    scale = counts.sum(1).clamp(min=1).rsqrt()
    scaled = 2 * (identity - scale[:, None] * counts * scale) / (lambda_max or 2) - identity
    terms = torch.cat([x, scaled @ x, 2 * scaled @ scaled @ x - x], 1)
    conv = recipes["from_dgl_cheb_conv"](linear.state_dict(prefix="linear."), 3)
    assert_close(conv(x, edges, lambda_max=lambda_max), linear(terms))


def test_pygcn(recipes, state):
    x, dense = torch.randn(9, 4), dense_adjacency(undirected_edges(), None, 9) + torch.eye(9)
    dense /= dense.sum(1, keepdim=True)
    matrix = adjacency(dense.nonzero().t().flip(0), dense[dense != 0], (9, 9))
    out = recipes["from_graph_conv"](state)(x, matrix)
    assert_close(out, dense @ x @ state["weight"] + state["bias"])
