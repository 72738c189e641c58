"""The cache of compiled code, on a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import finitely

SCAN = "import numpy, finitely; print(finitely.has_nan(numpy.full(99, numpy.nan)))"


@pytest.fixture
def package(tmp_path):
    source, leave_out = Path(finitely.__file__).parent, shutil.ignore_patterns("__pycache__")
    return shutil.copytree(source, tmp_path / "finitely", ignore=leave_out)


def scan(package, **variables):
    env = os.environ | {"PYTHONPATH": str(package.parent), "NUMBA_CACHE_DIR": ""} | variables
    return subprocess.check_output([sys.executable, "-c", SCAN], env=env, text=True)


def test_code_is_cached_and_an_edit_to_the_vector_type_is_noticed(package):
    assert scan(package) == "True\n"
    assert "data loaded" in scan(package, NUMBA_DEBUG_CACHE="1")
    with (package / "kernels/cpu/vector.py").open("a") as vector:
        vector.write("any_lane = formula(lambda mask: mask.lane(0) & 0)\n")
    assert scan(package) == "False\n"


def test_it_works_where_no_cache_can_be_written(package):
    # A file in each folder's place stops root too, which permissions would not.
    blocked = package / "kernels/cpu/__pycache__"
    blocked.touch()
    assert scan(package, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)) == "True\n"
    assert not list(package.parent.rglob("*.nbi"))
