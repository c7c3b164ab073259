"""The portable wheel's choices. `.ci/run` builds and installs the real one."""

import shlex
from pathlib import Path

import pytest

from csrc.buildtools import BuildError, wheel
from csrc.buildtools.cuda_choice import cuda_request

COMPILER = Path("a folder", "g++")


def test_settings_for_this_machine_do_not_reach_the_wheel():
    given = {"CXX": "clang++", "CXXFLAGS": "-march=native", "MAX_JOBS": "3"}
    environment = wheel.build_environment(given, COMPILER)
    assert shlex.split(environment["CXX"]) == [str(COMPILER)]
    assert "CXXFLAGS" not in environment and environment["MAX_JOBS"] == "3"


def test_cuda_is_left_out_unless_it_is_asked_for():
    assert wheel.build_environment({}, COMPILER)["GCNKERN_CUDA"] == "0"
    for request in ({"GCNKERN_CUDA": "1"}, {"TORCH_CUDA_ARCH_LIST": "9.0"}):
        assert cuda_request(wheel.build_environment(request, COMPILER))


def test_without_a_client_for_conda_forge_the_cure_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match="Put micromamba, mamba or conda on PATH"):
        wheel.build_wheel(tmp_path)
