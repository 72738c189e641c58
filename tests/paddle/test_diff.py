"""Recording on Paddle, and a model that is written in both Paddle and torch."""

from pathlib import Path

import numpy as np
import paddle
import pytest

import finitely
from finitely._kernels import backends, sketches
from finitely._kernels.cpu.sketch import sketch_run
from tests.shell import forked

PORT = Path(__file__).with_name("port.py")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("port")

    def record(framework, variant):
        if not (path := folder / f"{framework}-{variant}").exists():
            command = "finitely", "run", "--record", path, PORT, framework, variant
            run = forked(*command, folder=folder, framework=framework)
            assert run.code == 0, run.err
        return path

    return record


def test_a_faithful_port_is_rounding(recorded):
    records = recorded("torch", "same"), recorded("paddle", "same")
    for result in finitely.diff(*records), finitely.diff(*records[::-1]):
        assert result.verdict == "rounding" and result.error < 1e-3, str(result)
        assert result.checked.steps == 3 and "outputs of" not in str(result)


def test_paddles_log_softmax_is_found_to_clip(recorded):
    (finding,) = finitely.diff(recorded("torch", "cold"), recorded("paddle", "cold")).findings
    assert (finding.origin.op, finding.origin.cause) == ("log_softmax", "kernel")
    assert all("log_softmax" in side.place.source for side in finding.sides)
    assert "The lowest value is -235 in torch-cold and -65.3" in finding.origin.reason


@pytest.mark.parametrize(
    ("variant", "cause", "words"),
    [
        ("eps", "arguments", "`eps` is 1e-05"),
        ("gelu", "arguments", "`approximate` is 'none'"),
        ("decay", "arguments", "`weight_decay` is 0.1"),
        ("square", "weights", "it was not transposed"),
    ],
)
def test_a_slip_in_the_port(variant, cause, words, recorded):
    (finding,) = finitely.diff(recorded("torch", "same"), recorded("paddle", variant)).findings
    assert finding.origin.cause == cause and words in finding.origin.reason


def test_a_hand_written_backward(tmp_path):
    class Square(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.save_for_backward(x)
            ctx.factor = factor
            return x * x

        @staticmethod
        def backward(ctx, upstream):
            return upstream * ctx.saved_tensor()[0] * ctx.factor

    for name, factor in (("a", 2.0), ("again", 2.0), ("b", 3.0)):
        paddle.seed(0)
        with finitely.record(tmp_path / name):
            layer = paddle.nn.Linear(16, 8)
            Square.apply(layer(paddle.randn([8, 16])), factor).tanh().sum().backward()
    assert finitely.diff(tmp_path / "a", tmp_path / "again").verdict == "identical"
    origin = finitely.diff(tmp_path / "a", tmp_path / "b").findings[0].origin
    assert (origin.phase, origin.source[:15]) == ("backward", "return upstream")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_portable_sketch_is_that_of_the_cpu_kernel(dtype):
    x = np.random.default_rng(0).normal(size=(7, 300)).astype(dtype)
    x[1, :3] = np.nan, -np.inf, -1e9
    expected, got = np.empty((2, sketches.SEGMENTS, sketches.FIELDS))
    sketch_run(dtype, x.ctypes.data, x.size, 300, expected.ctypes.data)
    parts = backends.load("portable").sketch(paddle.to_tensor(x), 300)
    sketches.merge(parts.segments, parts.floats.numpy(), parts.integers.numpy(), got)
    np.testing.assert_array_equal(got[:, sketches.LOW :], expected[:, sketches.LOW :])
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-4)
