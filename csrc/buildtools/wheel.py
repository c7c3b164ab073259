"""Builds a wheel for every Linux with glibc 2.28 or later, with a toolchain from conda-forge."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from pathlib import Path

from csrc.buildtools import BuildError
from csrc.buildtools.cuda_choice import cuda_request

GLIBC = "2.28"
_GCC = "12.4"  # every CUDA from 12.0 on accepts it
_OLD_LIBSTDCXX = "7.5"  # GLIBCXX_3.4.24, the newest that manylinux_2_28 allows
_CONDA_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
# These could tie the libraries to this machine's processor, compiler or folders.
_LOCAL_SETTINGS = ("CXXFLAGS", "LDFLAGS", "LD_RUN_PATH", "LIBRARY_PATH", "NVCC_CCBIN")


def build_wheel(destination: Path) -> None:
    machine = platform.machine()
    if platform.system() != "Linux" or machine not in _CONDA_PLATFORMS:
        raise BuildError("the wheel needs Linux on x86-64 or AArch64", "Run: pip install .")
    environment = build_environment(os.environ, _compiler(machine))
    # setuptools would pack the modules that an earlier build left there.
    for earlier in Path("build").glob("lib.*"):
        shutil.rmtree(earlier)

    with tempfile.TemporaryDirectory() as folder:
        build = ["pip", "wheel", "-v", "--no-build-isolation", "--no-deps", "-w", folder, "."]
        subprocess.check_call([sys.executable, "-m", *build], env=environment)
        # This refuses any symbol that is too new. The user's torch brings its own libraries.
        repair = ["auditwheel", "repair", "--exclude=libtorch_cpu.so", "--exclude=libtorch_cuda.so"]
        repair += [f"--plat=manylinux_{GLIBC.replace('.', '_')}_{machine}", "--only-plat"]
        repair += [f"--wheel-dir={destination}", *map(str, Path(folder).iterdir())]
        subprocess.check_call([sys.executable, "-m", *repair], env=environment)


def build_environment(env: Mapping[str, str], compiler: Path) -> dict[str, str]:
    kept = {name: value for name, value in env.items() if name not in _LOCAL_SETTINGS}
    return kept | {
        "CXX": shlex.quote(str(compiler)),
        "GCNKERN_CUDA": env.get("GCNKERN_CUDA", "") if cuda_request(env) else "0",
        # auditwheel looks for patchelf there.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), env.get("PATH", os.defpath)]),
    }


def _compiler(machine: str) -> Path:
    root = Path("build", f"manylinux-gcc{_GCC}-glibc{GLIBC}").resolve()
    target = f"{machine}-conda-linux-gnu"
    if not (root / "ready").exists():
        shutil.rmtree(root, ignore_errors=True)
        suffix = _CONDA_PLATFORMS[machine]
        _install(root / "new", f"gxx_impl_{suffix}={_GCC}", f"sysroot_{suffix}={GLIBC}")
        _install(root / "old", "--no-deps", f"libstdcxx-ng={_OLD_LIBSTDCXX}")
        (libraries,) = (root / "new" / "lib" / "gcc" / target).glob(f"{_GCC}.*")
        (libraries / "specs").unlink()  # it writes the toolchain's folder into each library

        # What the old libstdc++ lacks is linked in from the new one's archive. The rest stays
        # shared, since an exception must be thrown by the runtime with which torch catches it.
        script = libraries / "libstdc++.so"
        script.unlink(missing_ok=True)
        script.write_text(f'INPUT("{root}/old/lib/libstdc++.so.6" -l:libstdc++.a)\n')
        (root / "ready").touch()
    return root / "new" / "bin" / f"{target}-g++"


def _install(prefix: Path, *arguments: str) -> None:
    conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if conda is None:
        cause = f"the wheel's toolchain for glibc {GLIBC} comes from conda-forge"
        raise BuildError(cause, "Put micromamba, mamba or conda on PATH")
    options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    subprocess.check_call([conda, "create", *options, "--prefix", str(prefix), *arguments])


if __name__ == "__main__":
    try:
        build_wheel(Path("dist"))
    except (BuildError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
