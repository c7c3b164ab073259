"""Compiles the CUDA sources and the op bodies into a library, with the host's C++ compiler.

Each file in the cache is named after its flags and its sources' text, so it serves any checkout.
"""

import ctypes
import fcntl
import hashlib
import os
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
KERNELS, EMULATOR = ROOT / "csrc" / "cuda", ROOT / "tests" / "emulator"
CACHE = ROOT / "build" / "emulator"
TORCH = Path(torch.__file__).parent
# Instrumented code loads only where ASan was preloaded, as `make test-emulator` does.
SANITIZED = hasattr(ctypes.CDLL(None), "__asan_init")

CXX = shlex.split(os.environ.get("CXX") or "c++")
INCLUDES = [ROOT / "csrc", EMULATOR, EMULATOR / "include"]
# Hidden, so that the stand-ins for CUDA's runtime and the real one never answer each other's calls.
COMPILE = [*CXX, "-std=c++17", "-fPIC", "-fvisibility=hidden", "-Wno-unknown-pragmas"]
# Packs are moved through built-in vector types, as is usual in CUDA.
COMPILE += ["-fno-strict-aliasing", "-x", "c++", "-c"]
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if SANITIZED else []
# With sanitizers, -O1 takes more than twice as long as -Og to compile.
FLAGS = {".cu": [*SANITIZE, "-Og", "-g1"] if SANITIZED else ["-O1"], ".cpp": ["-O2"]}
WITH_TORCH = ["-O0", "-isystem", TORCH / "include", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
LINK = [*SANITIZE, f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-Wl,--no-undefined"]


def build_library(overlay=None):
    """Files in the folder `overlay` take the place of those with the same path in csrc."""
    folders = [overlay, *INCLUDES] if overlay else INCLUDES
    sources = [_find(f"cuda/{path.name}", folders) for path in KERNELS.glob("*.cu")]
    sources += EMULATOR.glob("*.cpp")
    sources.sort(key=lambda path: (-path.stat().st_size, path.name))  # the slowest first
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock, ThreadPoolExecutor(os.cpu_count()) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another test run waits, and then finds it all made
        objects = list(pool.map(lambda source: _compile(source, folders), sources))
        names = [path.name for path in objects]
        return _make("library", ".so", [*CXX, "-shared", *objects, *LINK], [*names, *SANITIZE])


def _find(name, folders):
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def _texts(source, folders):
    """Of `source` and of all our headers that it includes."""
    paths, texts = [source], []
    for path in paths:
        texts.append(path.read_text())
        for name in re.findall(r'#include ["<](.+?)[">]', texts[-1]):
            if (header := _find(name, folders)) and header not in paths:
                paths.append(header)
    return texts


def _compile(source, folders):
    command, inputs = [*COMPILE, *FLAGS[source.suffix]], _texts(source, folders)
    inputs += command
    if source.name == "binding.cpp":
        command, inputs = command + WITH_TORCH, [*inputs, torch.__version__]
    command += [part for folder in folders for part in ("-I", folder)]
    return _make(source.stem, ".o", [*command, source], inputs)


def _make(stem, suffix, command, inputs):
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
    output = CACHE / f"{stem}-{digest[:16]}{suffix}"
    if not output.exists():
        unfinished = output.with_suffix(".unfinished")
        environment = {**os.environ, "LD_PRELOAD": ""}
        subprocess.run([*command, "-o", unfinished], env=environment, check=True)
        unfinished.replace(output)
    return output
