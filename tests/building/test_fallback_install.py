"""Builds a wheel and uses it, in processes that pretend to be on another system."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# Other packages choose their code as they are imported, so the pretence begins after that.
AS_IF_ON_WINDOWS = """
import os, platform, sys
platform.system = lambda: "Windows"
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
for name in ("fork", "getuid", "register_at_fork", "sched_getaffinity", "sysconf", "uname"):
    delattr(os, name)
"""

BUILD = f"""
import platform, setuptools.build_meta, sysconfig, uuid
platform.uname()
real_platform = sysconfig.get_platform()
sysconfig.get_platform = lambda: real_platform
{AS_IF_ON_WINDOWS}
sys.modules["torch"] = None
from csrc.buildtools import backend
assert backend.get_requires_for_build_wheel() == []
backend.build_wheel("dist")
"""

USE = f"""
import scipy.sparse.linalg, sys, torch, torch._dynamo, warnings
warnings.simplefilter("always", RuntimeWarning)
{AS_IF_ON_WINDOWS}
import gcnkern
print("imported", file=sys.stderr)
nodes = torch.arange(8)
edges = torch.stack([nodes, nodes.roll(1)])
graph, x = gcnkern.Graph.from_edge_index(torch.cat([edges, edges.flip(0)], 1)), torch.ones(8, 2)
gcnkern.GCNConv(2, 3)(x, graph).sum().backward()
assert gcnkern.spmm(graph, x).eq(2).all()
assert gcnkern.spectral.FourierBasis(gcnkern.laplacian(graph)).eigenvalues[0] == 0
assert 4 <= gcnkern.coarsen(graph, 1)[0][0].shape[0] < 8
from gcnkern.__main__ import main
open("edges.txt", "w").write("0 1\\n1 2\\n")
sys.exit(main(["edges.txt"]))
"""


def run(program, folder):
    settings = ("GCNKERN_BACKEND", "GCNKERN_CUDA", "PYTHONPATH", "TORCH_CUDA_ARCH_LIST")
    environment = {name: value for name, value in os.environ.items() if name not in settings}
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
def test_another_system_installs_the_fallback_and_is_told_once(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    for name in ("gcnkern", "csrc"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    cause = "the kernels were not built, because they need Linux and this is Windows"
    assert cause in run(BUILD, source).stdout

    (wheel,) = (source / "dist").glob("gcnkern-*.whl")
    zipfile.ZipFile(wheel).extractall(installed)
    assert list(installed.rglob("*.so")) == []
    result = run(USE, installed)
    at_import, in_use = result.stderr.split("imported")
    assert "Warning" not in at_import and in_use.count("RuntimeWarning") == 1
    assert cause in in_use and "GCNKERN_BACKEND=torch" in in_use
    assert "CPU back end:     torch" in result.stdout and cause in result.stdout
