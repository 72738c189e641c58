import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def c_library(tmp_path, monkeypatch):
    library, source = tmp_path / "kernels.so", Path(__file__).with_name("kernels.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-lm"], check=True)
    monkeypatch.setenv("C_KERNELS", str(library))
