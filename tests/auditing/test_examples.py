"""Audits of other ops, from a reference and example inputs."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.auditing.support import assert_reproduces, kinds, quick

RANDOM = torch.Generator().manual_seed(0)
X, WEIGHT = torch.randn(8, 64, generator=RANDOM), torch.randn(64, generator=RANDOM)


def layer_norm(x, weight, epsilon):
    return functional.layer_norm(x, x.shape[-1:], weight, eps=epsilon)


def one_pass_layer_norm(x, weight, epsilon):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * ((x * x).mean(-1, keepdim=True) - mean * mean + epsilon).rsqrt() * weight


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (layer_norm, (X, WEIGHT, 1e-5)),
        (functional.silu, (X,)),
        (torch.matmul, (X, X.T[:, :5])),
        (torch.log, (X.abs(),)),
        (lambda x: torch.var_mean(x, -1, correction=0), (X,)),
        (functional.embedding, (torch.tensor([0, 7, 3]), X)),
    ],
    ids=["layer_norm", "silu", "matmul", "log", "var_mean", "embedding"],
)
def test_an_honest_op_passes(function, example):
    reference = one_pass_layer_norm if function is layer_norm else function
    dtypes = ["float32"] if function is layer_norm else ["float32", "bfloat16"]
    report = quick(function, reference=reference, examples=[example], dtypes=dtypes)
    report.check()
    assert report.cases > 20


def test_a_variance_that_cancels_at_a_large_offset():
    examples = [(X, WEIGHT, 1e-5)]
    assert torch.allclose(one_pass_layer_norm(*examples[0]), layer_norm(*examples[0]), atol=1e-5)
    report = quick(one_pass_layer_norm, reference=layer_norm, examples=examples)
    assert "inaccurate" in kinds(report)
    assert any("offset 1000" in finding.case for finding in report.findings)
    for finding in report.findings:
        assert_reproduces(finding, one_pass_layer_norm, layer_norm, examples=examples)


def test_tied_axes_are_resized_together():
    def drops_the_tail(x, weight):
        whole = x.shape[-1] // 16 * 16
        return x[..., :whole] @ weight[:whole]

    report = quick(drops_the_tail, reference=torch.matmul, examples=[(X, WEIGHT)])
    assert [(finding.kind, finding.shape) for finding in report.findings] == [
        ("inaccurate", [1, 1])
    ]


def test_a_clip_in_another_op():
    def clamped(x):
        return functional.silu(x.clamp(max=20))

    report = quick(clamped, reference=functional.silu, examples=[(X,)])
    assert report.findings[0].threshold == pytest.approx(20)


def test_the_gradient_of_each_input_is_checked():
    def frozen(x, weight, epsilon):
        return layer_norm(x, weight.detach(), epsilon)

    examples = [(X, WEIGHT, 1e-5)]
    [finding] = quick(frozen, reference=layer_norm, examples=examples).findings
    assert (finding.kind, finding.summary[:7]) == ("gradient", "x1.grad")
    assert_reproduces(finding, frozen, layer_norm, examples=examples)


def test_the_users_examples_are_left_alone():
    x = np.linspace(-1, 1, 12).reshape(3, 4)
    before = x.copy()

    def in_place(x):
        return np.tanh(x, out=x)

    report = quick(in_place, framework="numpy", reference=in_place, examples=[(x,)])
    assert "input-modified" in kinds(report)
    np.testing.assert_array_equal(x, before)
    assert_reproduces(report.findings[0], in_place, np.tanh, examples=[(x,)], reference=np.tanh)


def test_an_example_keeps_its_strides():
    def flattens(x):
        return x.as_strided(x.shape, (x.shape[1], 1)).tanh()

    examples = [(X.T,)]
    [finding] = quick(flattens, reference=torch.tanh, examples=examples, sweep="none").findings
    assert finding.kind == "layout"
    assert_reproduces(finding, flattens, torch.tanh, examples=examples)
