import math

import paddle
import pytest

from tests.checkpoints.scanning import scan  # noqa: F401


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_what_paddle_saves(scan, dtype, protocol):  # noqa: F811
    state = paddle.nn.Linear(2, 3).state_dict()
    paddle.save(state, "m.pdparams", protocol=protocol)
    assert scan("m.pdparams").code == 0
    state["weight"] = paddle.to_tensor([[1.0, 2.0], [math.nan, math.inf]]).astype(dtype)
    paddle.save(state, "m.pdparams", protocol=protocol)
    paddle.save({"epoch": 3, "model": [state]}, "nest.PDPARAMS", protocol=protocol)
    found = scan(".").found()
    assert list(found) == ["weight", "model[0].weight"]
    for one in found.values():
        assert (one["dtype"], one["values"], one["first"]) == (dtype, "1 NaN, 1 +Inf", [1, 0])
