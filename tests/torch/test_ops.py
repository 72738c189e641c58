"""The ops with torch's autograd, transforms, autocast, compilation and the layers."""

import functools

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import finitely
import finitely.torch
import finitely.torch._ops.api
from tests.cases.case import FAMILY

TARGET = torch.tensor([3, -100, 0, 10])
EVERYTHING = {"label_smoothing": 0.1, "z_loss": 0.05, "softcap": 3.0}


@pytest.fixture(
    autouse=True, params=["portable", pytest.param("cpu", marks=pytest.mark.exhaustive)]
)
def backend(request, monkeypatch):
    """These tests are about the front end, so the default is the back end that compiles nothing."""
    monkeypatch.setenv("FINITELY_BACKEND", request.param)


# For what can only go wrong where a kernel uses raw memory.
on_the_cpu_back_end = pytest.mark.parametrize("backend", ["cpu"], indirect=True)


def logits(*shape, dtype=torch.float64):
    return torch.randn(
        shape or (4, 11), dtype=dtype, generator=torch.manual_seed(0)
    ).requires_grad_()


def weighted_loss(x):
    return finitely.cross_entropy(x, TARGET, weight=torch.linspace(0, 2, 11), **EVERYTHING)


FUNCTIONS = {
    "log_softmax": finitely.log_softmax,
    "softmax": functools.partial(finitely.softmax, axis=0),
    "logsumexp": finitely.logsumexp,
    "cross_entropy": lambda x: finitely.cross_entropy(x, TARGET, reduction="none"),
    "weighted": weighted_loss,
    "soft target with a gradient": lambda x: finitely.cross_entropy(
        x, x.flip(0).sigmoid(), **EVERYTHING
    ),
}
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


@every_function
def test_first_and_second_derivatives_in_both_modes(function):
    assert torch.autograd.gradcheck(
        function, logits(), check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, logits(), check_fwd_over_rev=True, fast_mode=True)


@every_function
def test_backward_twice_leaves_saved_logits_alone(function):
    x = logits()
    saved = x.tanh()  # its backward needs this very tensor
    before, total = saved.clone(), function(saved).square().sum()
    first, second = (torch.autograd.grad(total, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(saved, before)


@every_function
def test_vmap_and_per_sample_gradients(function):
    batch = logits(4, 3, 11)
    expected = torch.stack([function(x) for x in batch.unbind(1)])
    actual = torch.vmap(function, in_dims=1)(batch)
    assert_close(actual, expected)
    [gradient] = torch.autograd.grad(expected.square().sum(), batch)
    assert_close(torch.autograd.grad(actual.square().sum(), batch)[0], gradient)
    per_sample = torch.vmap(torch.func.grad(lambda x: function(x).square().sum()), 1, 1)
    assert_close(per_sample(batch), gradient)


def test_vmap_over_targets_weights_and_scalars():
    x, weights = logits(), torch.rand(2, 11)
    targets = torch.stack([TARGET, TARGET.flip(0)])

    def loss(target, weight):
        return finitely.cross_entropy(x, target, weight=weight)

    assert_close(torch.vmap(loss)(targets, weights), torch.stack([*map(loss, targets, weights)]))
    assert torch.vmap(finitely.softmax)(x[0]).tolist() == [1] * 11
    assert_close(torch.vmap(finitely.logsumexp)(x[0]), x[0])


def test_the_hessian_is_torchs():
    ours = torch.func.hessian(lambda x: finitely.cross_entropy(x, TARGET))
    theirs = torch.func.hessian(lambda x: torch.nn.functional.cross_entropy(x, TARGET))
    assert_close(ours(logits()), theirs(logits()))


# `test_opcheck` traces the operators of all of them.
@pytest.mark.parametrize(
    "name",
    [
        *("log_softmax", "logsumexp", "weighted"),
        *(
            pytest.param(name, marks=pytest.mark.exhaustive)
            for name in ("softmax", "cross_entropy", "soft target with a gradient")
        ),
    ],
)
def test_compiles_to_one_graph(name):
    function = FUNCTIONS[name]
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    x = logits()
    ours, eager = compiled(x), function(x)
    assert_close(ours, eager)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, eager)))


def test_compiled_code_reports_a_bad_target_and_fills_out():
    loss = torch.compile(finitely.cross_entropy, fullgraph=True, backend="aot_eager")
    with pytest.raises(IndexError, match=r"got 11 at \[2\]"):
        loss(logits(), torch.tensor([0, 1, 11, 2]))
    x, out = logits().detach(), torch.empty(4, 11, dtype=torch.float64)
    torch.compile(finitely.softmax, fullgraph=True, backend="aot_eager")(x, out=out)
    assert_close(out, x.softmax(-1))


def operator_samples():
    x, half = logits(dtype=torch.float32), logits(11, 4, dtype=torch.bfloat16).T
    plain, objective = x.detach(), (TARGET, torch.rand(11), 1, -100, 0.1, 3.0)
    statistics, rows = torch.rand(3, 4), torch.rand(4)
    for name in ("softmax", "log_softmax"):
        yield name, (x, 1)
        yield name, (half, 0)
        yield f"{name}_into", (plain, 1, torch.empty(4, 11))
        yield f"{name}_backward", (-plain.abs(), plain, 1)
    yield "logsumexp", (half, 1)
    yield "logsumexp_backward", (plain - 9, statistics, rows, 1)
    yield "cross_entropy", (x, *objective)
    yield "cross_entropy", (half, torch.rand(4, 11, requires_grad=True), None, 1, -100, 0.0, None)
    yield "cross_entropy_backward", (plain - 9, statistics, rows, None, *objective)


@pytest.mark.parametrize(("name", "arguments"), list(operator_samples()))
def test_opcheck(name, arguments):
    results = torch.library.opcheck(getattr(torch.ops.finitely, name).default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_autocast_gives_the_types_that_torch_gives():
    layer, x = torch.nn.Linear(5, 11), torch.randn(4, 5)
    with torch.autocast("cpu", torch.bfloat16):
        scores = layer(x)
        for op in FAMILY:
            assert getattr(finitely, op)(scores).dtype == getattr(torch, op)(scores, -1).dtype
        losses = [
            f(scores, TARGET) for f in (finitely.cross_entropy, torch.nn.functional.cross_entropy)
        ]
    assert_close(*losses)
    gradients = [torch.autograd.grad(loss, layer.weight, retain_graph=True) for loss in losses]
    assert_close(*gradients, atol=1e-2, rtol=1e-2)


def test_with_dtype_the_gradient_has_the_inputs_type():
    x = logits(dtype=torch.bfloat16)
    finitely.log_softmax(x, dtype=torch.float32)[0, 0].backward()
    assert x.grad.dtype == torch.bfloat16
    assert x.grad[0, 0] > 0


def test_a_dispatch_mode_sees_each_operator():
    seen = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.name())
            return op(*args, **kwargs)

    with Record():
        finitely.cross_entropy(logits(), TARGET).backward()
    ours = [name for name in seen if name.startswith("finitely::")]
    assert ours == ["finitely::cross_entropy", "finitely::cross_entropy_backward"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(11,), (0, 11), (7, 11), (3, 333, 11)], ids=str)
def test_the_mean_has_the_same_bits_under_a_dispatch_mode(shape, dtype):
    class Passive(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs)

    def step(factor):
        loss = finitely.cross_entropy(x, target, ignore_index=3)
        return loss, torch.autograd.grad(loss * factor, x)

    x, target = logits(*shape, dtype=dtype), torch.randint(11, shape[:-1])
    for factor in 1.0, 0.37, -1e-3, 65536.0:
        plain = step(factor)
        with Passive():
            assert_close(step(factor), plain, rtol=0, atol=0)


@on_the_cpu_back_end
def test_tensors_whose_memory_is_not_their_values():
    x = logits().detach()
    assert_close(finitely.softmax(torch._neg_view(x)), (-x).softmax(-1))
    assert finitely.cross_entropy(x.to("meta"), TARGET.to("meta")).is_meta
    with torch.inference_mode():
        assert_close(finitely.softmax(x + 0, out=torch.empty_like(x)), x.softmax(-1))
    with pytest.raises(TypeError, match=r"must be dense, got torch\.sparse_coo"):
        finitely.softmax(x.to_sparse())


def freed(tensor, keep=0):
    tensor.untyped_storage().resize_(keep)
    return tensor


def backward_after_freeing(x):
    loss = finitely.cross_entropy(x.requires_grad_(), TARGET)
    freed(x)
    loss.backward()


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x: finitely.log_softmax(freed(x)), "x"),
        (lambda x: finitely.softmax(freed(x[1:], x[1:].nbytes)), "x"),
        (lambda x: finitely.logsumexp(freed(x.T, x.nbytes - 1)), "x"),
        (lambda x: finitely.softmax(freed(x), dtype=torch.float32), "x"),
        (lambda x: finitely.softmax(x, out=freed(x.clone())), "out"),
        (lambda x: finitely.cross_entropy(x, freed(TARGET.int())), "target"),
        (lambda x: finitely.cross_entropy(x, TARGET, weight=freed(torch.ones(11))), "weight"),
        (lambda x: torch.ops.finitely.log_softmax(freed(x), 1), "x"),
        (backward_after_freeing, "logits"),
    ],
)
def test_a_freed_storage_is_an_error(call, name):
    with pytest.raises(ValueError, match=f"the memory of {name}, of shape .* was freed"):
        call(logits().detach().clone())


@on_the_cpu_back_end
def test_autograd_notices_a_write_through_out():
    x = logits()
    saved = x.exp()
    finitely.softmax(x.detach(), out=saved.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()
    with pytest.raises(ValueError, match="out= cannot be differentiated"):
        finitely.softmax(x, out=torch.empty_like(x))


@pytest.mark.parametrize("view", [lambda x: x[:, 1:], lambda x: x[:, :8], torch.Tensor.t])
def test_the_loss_keeps_no_copy_of_the_logits(view):
    x, saved = view(logits(300, 300)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        finitely.cross_entropy(x, torch.zeros(300, dtype=torch.long))
    others = [tensor.numel() for tensor in saved if tensor.data_ptr() != x.data_ptr()]
    assert 0 < sum(others) <= 5 * 300


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("name", ["LogSoftmax", "Softmax"])
@pytest.mark.parametrize("dim", [None, 0, -1])
def test_softmax_layers_drop_in(name, dim):
    for shape in ((9,), (4, 11), (9, 3, 4), (2, 9, 4, 5)):
        x = logits(*shape)
        assert_close(getattr(finitely.torch, name)(dim)(x), getattr(torch.nn, name)(dim)(x))


@pytest.mark.parametrize("shape", [(11,), (4, 11), (2, 11, 3, 4)], ids=str)
def test_the_loss_layer_drops_in(shape):
    options = {"weight": torch.rand(11).double(), "ignore_index": 3, "label_smoothing": 0.1}
    ours, theirs = finitely.torch.CrossEntropyLoss(**options), torch.nn.CrossEntropyLoss(**options)
    ours.load_state_dict(theirs.state_dict())
    x = logits(*shape)
    target = torch.arange(x.numel() // 11).view(shape[:1] + shape[2:] if x.dim() > 1 else ()) % 11
    assert_close(ours(x, target), theirs(x, target))


def test_the_loss_layer_takes_our_options_too():
    layer = finitely.torch.CrossEntropyLoss(torch.linspace(0, 2, 11), **EVERYTHING)
    assert torch.equal(layer(logits(), TARGET), weighted_loss(logits()))
