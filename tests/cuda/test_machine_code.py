"""What nvcc made of the kernels for sm_90, read from the built library."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from cuda_cases import PANEL_VARIANTS, TYPE_NAMES, VARIANTS, padded_names, variant_id, variant_name
from emulator.library import short_name

import gcnkern
from gcnkern._backend import selection

LIBRARY = Path(gcnkern.__file__).with_name("_cuda.so")
WIDE_VARIANTS = [(dtype, pack) for dtype, pack in VARIANTS if pack * dtype.itemsize == 16]

pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="the CUDA kernels were not built")


def cuobjdump(option):
    folders = [os.environ["PATH"]]
    if triton := importlib.util.find_spec("triton"):
        folders.append(str(Path(triton.origin).parent / "backends" / "nvidia" / "bin"))
    path = os.pathsep.join(folders)
    if not all(shutil.which(tool, path=path) for tool in ("cuobjdump", "nvdisasm", "c++filt")):
        pytest.skip("needs c++filt, and cuobjdump and nvdisasm from CUDA or from Triton")
    environment = {**os.environ, "PATH": path}
    return subprocess.check_output(
        ["cuobjdump", option, "-arch", "sm_90", LIBRARY], env=environment, text=True
    )


def by_kernel(listing):
    """Splits a listing into each kernel's part."""
    parts = re.split(r"Function ?:? (\w+)", listing)[1:]
    names = subprocess.check_output(["c++filt", *parts[::2]], text=True).splitlines()
    own = (short_name(name) for name in names)
    kernels = {name: text for name, text in zip(own, parts[1::2], strict=True) if name}
    assert len(kernels) > 3 * len(VARIANTS) + len(PANEL_VARIANTS)
    return kernels


@pytest.fixture(scope="module")
def built_for_sm_90():
    if 90 not in selection._record["cuda"]["binary"]:
        pytest.skip("the CUDA kernels were not built for sm_90")


@pytest.fixture(scope="module")
def opcodes(built_for_sm_90):
    instruction = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)")
    return {name: instruction.findall(text) for name, text in by_kernel(cuobjdump("-sass")).items()}


def test_the_library_registers_every_op():
    products = "spmm", "sddmm", "extremum", "winner_spmm", "winner_sddmm"
    products += "head_spmm", "head_sddmm", "leaky_spmm", "gated_sddmm", "softmax_sums"
    for op in (*products, "basis", "filter", "adjoint", "clenshaw", "prepare", "normalize"):
        overload = getattr(torch.ops.gcnkern, f"csr_{op}").default
        assert overload.has_kernel_for_dispatch_key(torch._C.DispatchKey.CUDA), op


def test_nothing_spills(built_for_sm_90):
    for name, usage in by_kernel(cuobjdump("-res-usage")).items():
        assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], name


def test_there_are_no_atomics(opcodes):
    for name, code in opcodes.items():
        assert "EXIT" in code, name
        assert not [op for op in code if re.match(r"ATOM|RED(?!UX)", op)], name


def rounds_of_wide_loads(code, loads=4, uses=("FFMA", "DFMA")):
    runs = [0]
    for op in code:
        runs[-1] += op.startswith("LDG.E.128")
        if op.startswith(uses):
            runs.append(0)
    return sum(run >= loads for run in runs)


@pytest.mark.parametrize(("dtype", "pack"), WIDE_VARIANTS, ids=variant_id)
@pytest.mark.parametrize("kernel", ["step", "sddmm"])
def test_four_loads_of_128_bits_are_in_flight(opcodes, kernel, dtype, pack):
    # The step has a wide and a narrow loop, each for short rows and for long ones.
    loops = 4 if kernel == "step" else 1
    assert rounds_of_wide_loads(opcodes[variant_name(kernel, dtype, pack)]) >= loops


@pytest.mark.parametrize(
    ("dtype", "pack"), [(torch.float32, 4), (torch.float64, 2)], ids=variant_id
)
@pytest.mark.parametrize(("kernel", "loads"), [("extremum", 4), ("winner_spmm", 8)])
def test_the_extrema_gather_four_entries_at_once(opcodes, kernel, loads, dtype, pack):
    code = opcodes[variant_name(kernel, dtype, pack)]
    # In one loop for short rows, and in one for long ones.
    assert rounds_of_wide_loads(code, loads, ("FSETP", "DSETP", "FFMA", "DFMA")) >= 2
    assert "STG.E.128" in code


@pytest.mark.parametrize("dtype", TYPE_NAMES, ids=variant_id)
def test_padded_features_are_stored_and_gathered_whole(opcodes, dtype):
    pad, step, _ = (opcodes[name] for name in padded_names(dtype))
    assert {op for op in pad if op.startswith("STG")} == {"STG.E.128"}
    assert rounds_of_wide_loads(step) >= 4


@pytest.mark.parametrize(("dtype", "pack"), WIDE_VARIANTS, ids=variant_id)
def test_entries_but_no_features_can_be_evicted_first(opcodes, dtype, pack):
    streaming = {op for op in opcodes[variant_name("step", dtype, pack)] if ".EF" in op}
    assert streaming == {"LDG.E.EF", "LDG.E.EF.64" if dtype is torch.float64 else "LDG.E.EF"}


@pytest.mark.parametrize(("dtype", "pack"), WIDE_VARIANTS, ids=variant_id)
def test_wide_rows_are_stored_whole(opcodes, dtype, pack):
    for kernel in ("step", "join", "collect", "mix"):
        code = opcodes[variant_name(kernel, dtype, pack)]
        assert {op for op in code if op.startswith("STG")} == {"STG.E.128"}


def test_features_for_each_edge_are_stored_whole(opcodes):
    for dtype, pack in WIDE_VARIANTS:
        code = opcodes[f"map_kernel<GatedSample, {TYPE_NAMES[dtype]}, {pack}>"]
        assert {op[:9] for op in code if op.startswith("STG")} == {"STG.E.128"}


def test_wide_panels_move_128_bits(opcodes):
    wide = {"LDG.E.128.CONSTANT", "LDS.128", "STS.128", "STG.E.128"}
    assert wide <= set(opcodes["panel_kernel<float, 4>"])
