"""The table of cases on Paddle tensors."""

import pytest

from tests.cases.case import F16, F32, check
from tests.cases.table import ROWS
from tests.paddle.driver import PaddleDriver


def rows(*dtypes):
    return [name for name, (_, _, dtype) in ROWS.items() if dtype in dtypes]


@pytest.mark.parametrize("name", ROWS)
def test_case(name):
    check(PaddleDriver("cpu"), *ROWS[name])


@pytest.mark.parametrize("name", rows(F16, F32))
def test_case_on_the_portable_back_end(name):
    check(PaddleDriver("portable"), *ROWS[name])


@pytest.mark.parametrize("name", rows(F32))
def test_case_with_a_gradient_that_can_be_differentiated(name):
    check(PaddleDriver("cpu", create_graph=True), *ROWS[name])
