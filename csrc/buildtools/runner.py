"""Runs a library's commands in parallel and, given ninja, only those that are out of date."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

_NINJA_RULES = """\
rule compile
  command = $argv
  depfile = $out.d
  deps = gcc
  description = compiling $out
rule link
  command = $argv
  description = linking $out
"""


@dataclass(frozen=True)
class Command:
    argv: list[str]
    inputs: list[Path]
    output: Path


@dataclass(frozen=True)
class Recipe:
    objects: list[Command]
    link: Command


def build(recipe: Recipe, package: Path) -> None:
    """Builds the library and puts it in `package`. Raises CalledProcessError on failure."""
    import fcntl  # Windows lacks it, and installs the fallback without coming here

    library = recipe.link.output
    library.parent.mkdir(parents=True, exist_ok=True)
    jobs = int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)
    # A virtual environment's programs are not on PATH unless it was activated.
    ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja")
    with open(library.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if ninja:
            subprocess.check_call([ninja, "-f", _write_ninja_file(recipe), "-j", str(jobs)])
        else:
            print("gcnkern: ninja was not found, so every source is compiled", flush=True)
            with ThreadPoolExecutor(jobs) as pool:
                list(pool.map(subprocess.check_call, (step.argv for step in recipe.objects)))
            subprocess.check_call(recipe.link.argv)
        replace_file(package / library.name, library.read_bytes())


def replace_file(path: Path, content: bytes) -> None:
    """Renames into place: writing over a library crashes the processes that have it loaded."""
    if path.exists() and path.read_bytes() == content:
        return
    staged = path.with_name(f".{os.getpid()}{path.name}")
    staged.write_bytes(content)
    staged.replace(path)


def _write_ninja_file(recipe: Recipe) -> Path:
    folder = recipe.link.output.parent
    text = f"builddir = {folder}\n{_NINJA_RULES}"
    for step in (*recipe.objects, recipe.link):
        rule = "link" if step is recipe.link else "compile"
        text += f"build {step.output}: {rule} {' '.join(map(str, step.inputs))}\n"
        text += f"  argv = {shlex.join(step.argv).replace('$', '$$')}\n"
    path = folder / "build.ninja"
    path.write_text(text)
    return path
