"""The whole table of cases on Paddle tensors."""

import pytest

from tests.cases.case import check
from tests.cases.table import ROWS
from tests.paddle.driver import PaddleDriver

DRIVERS = [PaddleDriver("cpu"), PaddleDriver("cpu", create_graph=True), PaddleDriver("portable")]


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("driver", DRIVERS, ids=lambda driver: driver.name)
def test_case(driver, name):
    check(driver, *ROWS[name])
