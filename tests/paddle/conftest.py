from unittest import mock

import paddle
import pytest


@pytest.fixture(autouse=True)
def seeded():
    paddle.seed(0)


@pytest.fixture
def make_scaler():
    """Paddle turns a scaler off on the CPU, though all that it does works there."""
    state = paddle.amp.grad_scaler.amp_global_state()

    def make(scale):
        with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
            scaler = paddle.amp.GradScaler(init_loss_scaling=scale)
        scaler._scale = scaler._scale[0]  # Paddle's `float` of a 1-d tensor fails with NumPy 2.4
        return scaler

    with mock.patch.object(state, "amp_dtype", "float16"):
        yield make
