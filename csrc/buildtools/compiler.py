"""Finds the C++ compiler, or tells why this machine cannot build the kernels."""

import os
import platform
import shlex
import shutil
import subprocess

from csrc.buildtools import BuildError

_USUAL_NAMES = ("c++", "g++", "clang++")


def cxx() -> list[str]:
    """The command, which is empty if there is none. One named in CXX is used even if absent."""
    return shlex.split(os.environ.get("CXX", "")) or list(filter(shutil.which, _USUAL_NAMES))[:1]


def obstacle() -> BuildError | None:
    """What leaves only the fallback to install. A compiler that fails is an error instead."""
    if platform.system() != "Linux":
        return BuildError(f"they need Linux and this is {platform.system()}", "Install on Linux")
    if not cxx():
        # pip keeps the wheel that it builds from a repository's commit.
        cure = "Install a wheel from `make wheel`, or install g++ and then gcnkern again with pip's"
        options = "--force-reinstall --no-deps --no-cache-dir"
        return BuildError("no C++ compiler was found", f"{cure} `{options}`")
    return None


def version() -> str:
    try:
        return subprocess.check_output([*cxx(), "--version"], text=True).partition("\n")[0]
    except (OSError, subprocess.CalledProcessError) as error:
        cure = "Install g++ or clang++, or name one in CXX"
        raise BuildError(f"the C++ compiler does not run ({error})", cure) from None
