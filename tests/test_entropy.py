"""`log_prob_and_entropy` against the float64 reference, on every back end."""

from math import inf, nan

import numpy as np
import pytest
import torch

import finitely
from finitely import reference
from finitely._bench.timing import peak_extra_bytes
from tests.kernels.devices import PORTABLE, TRITON

F32, BF16, F64 = torch.float32, torch.bfloat16, torch.float64


def normal(*shape, scale=3.0):
    return scale * np.random.default_rng(0).normal(size=shape)


# Logits, options and the type. Every fourth target is ignored.
CASES = {
    "rows": (normal(9, 300), {}, F32),
    "narrow": (normal(40, 3), {"temperature": 0.7}, F64),
    "inner axis": (normal(2, 21, 18), {"axis": 1, "temperature": 2.0}, BF16),
    "one row": (normal(5), {}, F32),
    "long": (normal(2, 70_001) + np.linspace(-30, 0, 70_001), {"temperature": 0.6}, F32),
    "longer than the pieces": (np.linspace(-60, 0, 140_000)[None], {}, BF16),
    "certain": ([[0.0, -30, -35], [-1e4, 1e4, 0], [50, 0, 0]], {}, F32),
    "masked": ([[0.0, -inf, 1], [-inf, -inf, 2], [3e38, -3e38, 0], [nan, 0, 0]], {}, F32),
    "masked start": (np.r_[np.full(20_000, -inf), normal(99)][None], {}, F32),
    "no probabilities": ([[inf, 0, 0], [-inf] * 3, [0, nan, 0]], {}, F32),
    "no rows": (np.zeros((0, 7)), {}, F32),
}


def assert_close(actual, expected, tolerance, scale=0.0):
    actual = actual.detach().double().cpu().numpy()
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale + 1e-37)


@pytest.fixture(params=[pytest.param(None, id="cpu"), *PORTABLE, *TRITON])
def device(request, monkeypatch):
    if request.param is not None:
        monkeypatch.setenv("FINITELY_BACKEND", request.param.backend)
    return request.param.device if request.param else "cpu"


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, device):
    values, options, dtype = CASES[name]
    x = torch.tensor(np.array(values, float), device=device).to(dtype).requires_grad_()
    exact, axis = x.detach().double().cpu().numpy(), options.get("axis", -1)
    rows = np.moveaxis(exact, axis, -1).shape[:-1]
    order = np.arange(np.prod(rows, dtype=int)).reshape(rows)
    target = np.where(order % 4 == 3, -100, order % x.shape[axis])
    results = finitely.log_prob_and_entropy(x, torch.tensor(target, device=device), **options)
    expected = reference.log_prob_and_entropy(exact, target, **options)
    for result, values in zip(results, expected, strict=True):
        assert result.dtype == (F64 if dtype == F64 else F32)
        assert_close(result, values, 1e-12 if dtype == F64 else 2e-5)

    for factors in (1.0, 0.0), (0.0, 1.0), (-0.5, 2.0):
        loss = sum(f * result.sum() for f, result in zip(factors, results, strict=True) if f)
        [gradient] = torch.autograd.grad(loss, x, retain_graph=True)
        slopes = reference.log_prob_and_entropy_gradient(exact, target, factors, **options)
        largest = np.nan_to_num(abs(slopes)).max(initial=0)
        assert_close(gradient, slopes, {F64: 1e-12, F32: 2e-5, BF16: 8e-3}[dtype], largest / 10)
    np.testing.assert_array_equal(x.detach().double().cpu().numpy(), exact)


def test_the_reference_is_torchs_categorical():
    x, target = torch.tensor(normal(4, 9), requires_grad=True), torch.arange(4)
    policy = torch.distributions.Categorical(logits=x / 0.7)
    expected = policy.log_prob(target), policy.entropy()
    arguments = x.detach().numpy(), target.numpy()
    results = reference.log_prob_and_entropy(*arguments, temperature=0.7)
    assert_close(torch.stack(expected), results, 1e-12)
    [gradient] = torch.autograd.grad((expected[0] + 3 * expected[1]).sum(), x)
    slopes = reference.log_prob_and_entropy_gradient(*arguments, (1, 3), temperature=0.7)
    assert_close(gradient, slopes, 1e-12, 1)


def test_numpy():
    x, target = normal(6, 50).astype("float32")[:, ::2], [0, 1, 2, -100, 4, 24]
    results = finitely.log_prob_and_entropy(x, target)
    np.testing.assert_allclose(results, reference.log_prob_and_entropy(x, target), rtol=2e-5)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
def test_every_kind_of_derivative():
    x, target = torch.tensor(normal(3, 4), requires_grad=True), torch.tensor([0, -100, 3])

    def both(x):
        return finitely.log_prob_and_entropy(x, target, temperature=0.8)

    assert torch.autograd.gradcheck(both, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(both, x)
    batched = torch.vmap(finitely.log_prob_and_entropy)(x, target)
    torch.testing.assert_close(batched, finitely.log_prob_and_entropy(x, target))
    torch.library.opcheck(
        torch.ops.finitely.log_prob_and_entropy.default,
        (x, target, 1, -100, 1.25),
        test_utils=("test_schema", "test_autograd_registration", "test_faketensor"),
    )


def test_it_compiles_whole_and_is_no_alarm_to_the_guard():
    x, target = torch.tensor([[0.0, -inf, 1.0]], requires_grad=True), torch.tensor([2])

    def loss(x):
        return sum(finitely.log_prob_and_entropy(x, target)).sum()

    with finitely.guard():
        expected = torch.autograd.grad(loss(x), x)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x), expected)


def test_logits_without_their_last_position_are_not_copied():
    x, target = torch.randn(4, 65, 40_000), torch.randint(40_000, (4, 64))
    shifted = x[:, :-1].requires_grad_()
    results = [finitely.log_prob_and_entropy(one, target) for one in (shifted, shifted.clone())]
    assert peak_extra_bytes(lambda: finitely.log_prob_and_entropy(shifted, target)) < x.nbytes / 8
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(sum(r).sum(), shifted) for r in results))
    target[2, 7] = -1
    with pytest.raises(IndexError, match=r"at \[2, 7\]"):
        finitely.log_prob_and_entropy(shifted, target)


@pytest.mark.parametrize(
    ("target", "options", "error", "message"),
    [
        ([0, 5], {}, IndexError, r"log_prob_and_entropy: .* from 0 to 4, .* got 5 at \[1\]"),
        ([0.0, 1.0], {}, TypeError, "must hold integer classes"),
        ([0], {}, ValueError, r"must have shape \(2,\)"),
        ([0, 1], {"temperature": 0}, ValueError, "temperature must be positive"),
    ],
)
def test_a_wrong_call(target, options, error, message):
    with pytest.raises(error, match=message):
        finitely.log_prob_and_entropy(torch.zeros(2, 5), torch.tensor(target), **options)
