"""Hooks the native build into setuptools. The package's metadata is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# pip does not put the project's root on the import path.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from csrc.buildtools.native import build_into


class BuildNative(build_ext):
    def run(self) -> None:
        build_into(Path("gcnkern") if self.inplace else Path(self.build_lib, "gcnkern"))

    def get_ext_filename(self, fullname: str) -> str:
        # The libraries hold no Python module, so their names carry no interpreter tag.
        return fullname.replace(".", "/") + ".so"


setup(ext_modules=[Extension("gcnkern._cpu", sources=[])], cmdclass={"build_ext": BuildNative})
