"""The whole table of cases on the Triton and portable back ends."""

import math

import numpy as np
import pytest

from finitely.kernels.portable import chunks
from tests.cases.case import F32, check
from tests.cases.table import ROWS
from tests.kernels.devices import PORTABLE, TRITON


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # the interpreter's maximum is NumPy's nanmax
@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("driver", PORTABLE + TRITON)
def test_case(driver, name):
    check(driver, *ROWS[name])


def _size(case):
    return np.size(case.x(np.random.default_rng(0)) if callable(case.x) else case.x)


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row[2] == F32])
@pytest.mark.parametrize("driver", PORTABLE[:1])
def test_case_in_many_chunks(driver, name, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", math.ceil(_size(ROWS[name][0]) / 13) + 1)
    check(driver, *ROWS[name])
