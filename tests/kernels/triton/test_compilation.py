"""Every kernel compiles for real GPUs, and the machine code has the shape that speed needs."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys

import pytest
import torch

import finitely
import finitely._kernels.triton as package
from finitely._kernels import backends

EACH_KERNEL_ONCE = [
    "sm_90",
    "whole rows",
    "long rows",
    "plain loss",
    "entropy",
    "scan of many",
    "summary",
    "sketch",
]
ALIGNED = "whole rows", "long rows", "plain loss", "entropy"
EVERY_VARIANT = [
    pytest.param([target], marks=pytest.mark.exhaustive) for target in ("sm_90", "gfx942", "sm_80")
]


@pytest.fixture(
    scope="module",
    params=[EACH_KERNEL_ONCE, *EVERY_VARIANT],
    ids=lambda calls: f"{calls[0]}-{len(calls) - 1 or 'all'}",
)
def compiled(request):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.triton.ahead_of_time", *request.param]
    process = subprocess.run(command, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_the_machine_code(compiled):
    kernels = [kernel | {"call": call} for call in compiled for kernel in compiled[call]]
    modules = (f"{package.__name__}.{m.name}" for m in pkgutil.iter_modules(package.__path__))
    names = {name for module in modules for name in vars(importlib.import_module(module))}
    assert {k["name"] for k in kernels} == {name for name in names if name.endswith("_kernel")}

    for kernel in kernels:
        is_check = kernel["name"] == "check_labels_kernel"
        assert kernel["threads"] <= 1024 and kernel["shared"] <= 48 * 1024, kernel
        assert kernel["asserts"] == is_check, kernel
        assert is_check or not kernel["spilled"], kernel
        # Some GPUs have no float64, and many have little.
        if kernel["call"] in (*ALIGNED, "every option", "summary", "sketch"):
            assert is_check or not kernel["float64"], kernel
        if kernel["call"] in ALIGNED or "scan" in kernel["call"]:
            assert is_check or kernel["vector_bytes"], kernel

    forward = compiled["whole rows"][0]
    assert forward["vector_bytes"] * forward["threads"] == 4096 * 4, "a row is read once"
    assert len(compiled["scan of many"]) == 1, "32 tensors take one launch"


@pytest.mark.parametrize(
    ("call", "rows", "classes"),
    [("long rows", 1 << 15, 131072), ("plain loss", 8192, 128256), ("entropy", 8192, 151936)],
)
def test_a_long_row_spans_programs_and_is_read_once(compiled, call, rows, classes):
    *_, forward, backward = compiled[call]
    is_softmax = call == "long rows"
    for kernel, arrays in (forward, 1), (backward, 2 if is_softmax else 1):
        pieces = kernel["programs"] // rows
        assert pieces >= 16
        # A softmax has its loads again in one loop, for a program that has waited in vain.
        assert kernel["loops"] == is_softmax + (kernel["blocks"] > 1)
        each = kernel["vector_bytes"] // (1 + is_softmax)
        if kernel["target"] == "hip" and not is_softmax:
            each -= 8  # there the label's load looks like that of a vector
        loaded = each * kernel["threads"] * kernel["blocks"]
        assert loaded * (pieces - 1) < arrays * classes * 2 <= loaded * pieces, kernel


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.setenv("FINITELY_BACKEND", "triton")
    backends.load("triton")  # first, since the kernels keep the value that they are imported with
    monkeypatch.setattr("finitely._kernels.triton.launching.INTERPRETED", False)
    with pytest.raises(ValueError, match="on the CPU; to run the kernels in Triton's interpreter"):
        finitely.softmax(torch.ones(2))
