"""Paths that only large arrays take, and shapes that the table does not list."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import finitely
from finitely._kernels.cpu.tiles import launch
from tests.cases.case import BF16, F32, Case, check, normal
from tests.cases.guard_bytes import GuardBytes
from tests.cases.table import labels
from tests.cases.torch_driver import TorchDriver


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=pytest.mark.exhaustive)], ids=str)
def test_streamed_rows_at_every_alignment(dtype, monkeypatch):
    x = normal(45, 1025)(np.random.default_rng(0)).astype(dtype)
    expected = finitely.log_softmax(x)
    monkeypatch.setattr(launch, "_STREAMED_BYTES", 0)
    monkeypatch.setattr(launch, "_plan", launch._plan.__wrapped__)
    case = Case("streamed", normal(45, 1039), labels(1039, 45))
    check(TorchDriver("cpu"), case, "cross_entropy", dtype)
    check(TorchDriver("cpu"), Case("streamed", normal(45, 1039)), "log_softmax", dtype)
    for offset in range(65):
        with GuardBytes() as guarded:
            block = guarded.empty_array((offset + x.nbytes,), np.uint8)
            out = np.ndarray(x.shape, dtype, block, offset)
            assert finitely.log_softmax(guarded.array(x), out=out).tobytes() == expected.tobytes()
            assert (block[:offset] == 0xFF).all()


@pytest.mark.exhaustive
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["log_softmax", "softmax", "logsumexp", "cross_entropy"]),
    st.integers(1, 70),
    st.integers(1, 700),
    st.sampled_from([1, 1, 1, 2, 15, 17]),
    st.sampled_from([1e-3, 1, 30]),
)
def test_any_shape_and_scale(op, outer, classes, inner, scale):
    target = labels(classes, outer, inner) if op == "cross_entropy" else None
    case = Case("any", normal(outer, classes, inner, scale=scale), target, {"axis": 1})
    check(TorchDriver("cpu"), case, op, F32)


@pytest.mark.parametrize(
    "shape",
    [pytest.param((1, 2**31 + 64), marks=pytest.mark.exhaustive), (2**15 + 1, 2**16)],
    ids=str,
)
def test_more_than_two_billion_elements(shape):
    x = np.zeros(shape, np.float16)  # untouched pages take no memory
    x[-1, -1] = 20
    loss = finitely.cross_entropy(x, np.full(shape[0], shape[1] - 1), reduction="none")
    assert loss[-1] == pytest.approx(math.log1p((shape[1] - 1) * math.exp(-20)), rel=1e-5)
