"""setuptools' build backend, which has pip fetch torch only if there are kernels to compile."""

from typing import Any

from setuptools.build_meta import *  # noqa: F403

from csrc.buildtools import compiler


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [] if compiler.obstacle() else ["ninja", "numpy", "pybind11>=2.13", "torch>=2.10"]


get_requires_for_build_editable = get_requires_for_build_wheel
