"""What the table of cases does not cover: arguments, autograd and `auto_cast`."""

import ctypes
import math
import resource
from contextlib import contextmanager

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import finitely
from finitely import reference
from tests.shell import fresh, write


def leaf(*shape, dtype="float64"):
    x = paddle.randn(shape, "float64").astype(dtype)
    x.stop_gradient = False
    return x


@contextmanager
def auto_casting(level):
    """On the CPU, `auto_cast` warns and turns itself off. This sets what it sets on a device."""
    tracer = paddle.base.framework._dygraph_tracer()
    with pytest.warns(UserWarning, match="no effect"), paddle.amp.auto_cast(dtype="bfloat16"):
        tracer._amp_level, tracer._amp_dtype = getattr(paddle.base.core.AmpLevel, level), "bfloat16"
        yield


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_under_auto_cast_results_are_float32_as_paddles_are(level, backend, monkeypatch):
    monkeypatch.setenv("FINITELY_BACKEND", backend)
    x, labels = leaf(4, 70, dtype="bfloat16"), paddle.arange(4)
    with auto_casting(level):
        log_p, loss = finitely.log_softmax(x), finitely.cross_entropy(x, labels)
    loss.backward()
    values = x.astype("float64").numpy()
    assert (log_p.dtype, loss.dtype, x.grad.dtype) == (paddle.float32, paddle.float32, x.dtype)
    np.testing.assert_allclose(log_p, reference.log_softmax(values), rtol=1e-5)
    np.testing.assert_allclose(loss, reference.cross_entropy(values, labels.numpy()), rtol=1e-5)


LABELS = np.array([1, 4, 0])


@pytest.mark.parametrize(
    "op",
    [
        finitely.log_softmax,
        finitely.softmax,
        finitely.logsumexp,
        lambda x: finitely.cross_entropy(x, paddle.to_tensor(LABELS), z_loss=0.1, softcap=3.0),
    ],
)
def test_the_second_derivative_is_the_slope_of_the_first(op, monkeypatch):
    monkeypatch.setenv("FINITELY_BACKEND", "portable")  # it compiles nothing
    x, direction = leaf(3, 5), paddle.randn([3, 5], "float64")

    def slope(at, **options):
        return paddle.grad(op(at).square().sum(), at, **options)[0]

    (second,) = paddle.grad((slope(x, create_graph=True) * direction).sum(), x)
    difference = (slope(x + direction * 1e-6) - slope(x - direction * 1e-6)).numpy() / 2e-6
    np.testing.assert_allclose(second, difference, atol=1e-6)


def test_a_soft_target_gets_its_gradient_and_a_second_backward_does_not_crash():
    x, target = leaf(3, 5), leaf(3, 5)
    loss = finitely.cross_entropy(x, target, reduction="sum")
    gradients = [paddle.grad(loss, target, retain_graph=True)[0] for _ in range(2)]
    loss.backward(retain_graph=True)
    for gradient in *gradients, target.grad:
        np.testing.assert_allclose(gradient, -reference.log_softmax(x.numpy()), rtol=1e-12)
    with pytest.raises(OSError, match="twice"):
        loss.backward()


def test_dtype_casts_first_and_the_gradient_has_the_inputs_type():
    x = leaf(2, 5, dtype="float16")
    for dtype in "float32", paddle.float32, np.float32:
        assert finitely.softmax(x, dtype=dtype).dtype == paddle.float32
    finitely.softmax(x, dtype="float32")[0, 0].backward()
    assert x.grad.dtype == paddle.float16


def test_out_is_filled_through_a_view_too():
    x, block = paddle.randn([3, 4]), paddle.zeros([2, 4, 3])
    for out in block[0].reshape([3, 4]), block[1].T:
        assert finitely.log_softmax(x, out=out) is out
    expected = reference.log_softmax(x.numpy())
    np.testing.assert_allclose(block[0].reshape([3, 4]), expected, rtol=1e-5)
    np.testing.assert_allclose(block[1].T, expected, rtol=1e-5)


def test_a_strided_input_stays_a_view_of_its_base():
    base = leaf(5, 3)
    view = base.T
    finitely.cross_entropy(view, paddle.to_tensor(LABELS)).backward()
    assert (view.data_ptr(), view.strides) == (base.data_ptr(), [1, 3])


def test_logits_that_were_changed_since_the_forward_pass_are_refused():
    logits = leaf(3, 5) * 2
    loss = finitely.cross_entropy(logits, paddle.to_tensor(LABELS))
    logits.scale_(2.0)
    with pytest.raises(OSError, match="changed in place"):
        loss.backward()


@pytest.mark.parametrize("guarded", [False, True])
def test_a_graph_that_is_dropped_is_freed(guarded):
    x = leaf(1024, 1024, dtype="float32")

    def peak_after(calls):
        with finitely.guard(enabled=guarded):
            for _ in range(calls):
                finitely.log_softmax(x.exp().sqrt())
        return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

    before = peak_after(5)
    assert peak_after(20) - before < 40e6  # each call makes 12 MB


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: finitely.softmax(x.astype("int64")), TypeError, "got paddle.int64"),
        (lambda x: finitely.softmax(x, dtype="int32"), TypeError, "dtype must be"),
        (lambda x: finitely.softmax(x, 2), IndexError, "axis must be from -2 to 1"),
        (lambda x: finitely.softmax(x, out=x), ValueError, "must not share memory"),
        (lambda x: finitely.softmax(x.to_sparse_coo(2)), TypeError, "must be dense"),
        (lambda x: x._clear_data() or finitely.softmax(x), ValueError, "x, .* was freed"),
        (lambda x: finitely.cross_entropy(x, LABELS), TypeError, "must be a Paddle tensor"),
        (lambda x: finitely.cross_entropy(x, paddle.arange(3) * 3), IndexError, r"6 at \[2\]"),
    ],
)
def test_a_wrong_call_names_its_cause(call, error, words):
    with pytest.raises(error, match=words):
        call(paddle.randn([3, 5]))


@pytest.mark.parametrize("dtypes", [["float32"], pytest.param(None, marks=pytest.mark.exhaustive)])
def test_the_audit_finds_the_clip_in_paddles_log_softmax_and_nothing_in_ours(dtypes):
    def audit(fn, budget):
        options = {"dtypes": dtypes, "sweep": "small", "progress": False, "budget": budget}
        return finitely.audit(fn, "log_softmax", "paddle", **options)

    # Paddle's takes a time that is quadratic in the width.
    assert [finding.kind for finding in audit(F.log_softmax, 2).findings] == ["clipped"]
    assert audit(finitely.log_softmax, math.inf).findings == []


def test_the_audit_allows_for_a_gradient_that_cancels():
    def unit(x):
        return x * (x * x).mean(-1, keepdim=True).rsqrt()

    options = {"examples": [(paddle.linspace(1e-4, 1e-3, 32).reshape([32, 1]),)], "sweep": "none"}
    finitely.audit(unit, None, "paddle", reference=unit, **options).check()


def test_the_audit_sees_a_write_past_the_output():
    def overruns(x, axis):
        out = paddle.empty_like(x)
        out[...] = finitely.log_softmax(x.detach(), axis)
        if out.ndim and out.data_ptr():
            end = out.data_ptr() + int(out.size) * out.element_size()
            ctypes.memset(end, 0, 4 * (out._holder_size() > end - out.data_ptr() + 4096))
        return out

    report = finitely.audit(overruns, framework="paddle", dtypes=["float32"], sweep="small")
    assert any("past" in str(finding) for finding in report.findings), report


def test_a_paddle_program_never_imports_torch(tmp_path):
    script = write(
        tmp_path,
        """
        import sys
        import paddle
        import finitely
        from finitely.paddle import CrossEntropyLoss, ParallelCrossEntropy, log_softmax

        model = paddle.nn.Linear(2, 3)
        optimizer = paddle.optimizer.SGD(parameters=model.parameters())

        @finitely.watch(model, optimizer, on_harm="skip")
        def step(x):
            loss = CrossEntropyLoss()(model(x), paddle.arange(2))
            (loss + ParallelCrossEntropy()(model(x), paddle.arange(2)).sum()).backward()
            return loss

        step(paddle.zeros([2, 2]).log() * 0)
        optimizer.step()
        assert step.findings and finitely.summarize(model.state_dict()).finite == 9
        finitely.audit(log_softmax, framework="paddle", dtypes=["float32"], sweep="small")
        assert not {"torch", "triton"} & sys.modules.keys()
        """,
    )
    run = fresh("-m", "finitely", "run", "--ignore", "*", script, folder=tmp_path)
    assert run.code == 0, run.err
    assert "inside itself" not in run.err


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("bfloat16", 8e-3)])
@pytest.mark.parametrize("factors", [(1.0, 0.0), (0.0, 1.0), (-0.5, 2.0)])
def test_log_prob_and_entropy(factors, dtype, tolerance, backend, monkeypatch):
    monkeypatch.setenv("FINITELY_BACKEND", backend)
    x, target = leaf(2, 70, 3, dtype=dtype), np.array([[0, -100, 69], [5, 6, 7]])
    values, options = x.astype("float64").numpy(), {"axis": 1, "temperature": 0.7}
    results = finitely.log_prob_and_entropy(x, paddle.to_tensor(target), **options)
    expected = reference.log_prob_and_entropy(values, target, **options)
    np.testing.assert_allclose(paddle.stack(results), expected, rtol=min(tolerance, 2e-5))
    sum(f * result.sum() for f, result in zip(factors, results, strict=True) if f).backward()
    slopes = reference.log_prob_and_entropy_gradient(values, target, factors, **options)
    assert x.grad.dtype == x.dtype
    np.testing.assert_allclose(x.grad.astype("float64"), slopes, tolerance, tolerance / 100)
