"""Over PyTorch's own op samples, the guard raises nothing and changes no bit."""

import gc
import itertools
import os
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import finitely
from tests.guard.support import INF, NAN

# FINITELY_ALL_SAMPLES=1 runs every sample of every op, which takes some minutes.
SAMPLES = None if os.environ.get("FINITELY_ALL_SAMPLES") else 4
# LAPACK and the index arithmetic of these may crash or hang on NaN, guard or no guard.
NO_NAN = (
    "linalg",
    "svd",
    "lowrank",
    "pinv",
    "lu",
    "chol",
    "qr",
    "grid_sampl",
    "hist",
    "pool",
    "matrix_exp",
)


class EmptyMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def outcome(op, sample, context):
    def private_copy(value):
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return value
        return value.detach().clone().requires_grad_(value.requires_grad)

    first, args, kwargs = tree_map(private_copy, (sample.input, sample.args, sample.kwargs))
    torch.default_generator.manual_seed(0)
    try:
        with context:
            outputs = tree_leaves(op(first, *args, **kwargs))
            inputs, roots = (
                [t for t in tree_leaves(nest) if isinstance(t, torch.Tensor) and t.requires_grad]
                for nest in ((first, args), outputs)
            )
            roots = [root for root in roots if root.layout == torch.strided]
            if inputs and roots:
                upstream = [torch.ones_like(root) for root in roots]
                outputs += torch.autograd.grad(roots, inputs, upstream, allow_unused=True)
    except Exception as error:
        return type(error)
    return [bits(output) for output in outputs], bits(torch.get_rng_state())


@pytest.fixture(autouse=True)
def frozen_heap():
    """Thousands of guards make garbage, and each collection would walk all of op_db."""
    gc.freeze()
    yield
    gc.unfreeze()


def bits(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    dense = value.detach().to_dense().resolve_conj().resolve_neg()
    return dense.shape, dense.flatten().clone(memory_format=torch.contiguous_format).view(
        torch.uint8
    ).numpy().tobytes()


@pytest.mark.parametrize(
    ("dtype", "spoiled", "deferred"),
    [
        (torch.float32, False, False),
        (torch.float32, True, False),
        (torch.float32, True, True),
        (torch.complex64, True, False),
    ],
)
def test_the_guard_gives_the_bits_of_an_empty_mode(dtype, spoiled, deferred):
    from torch.testing._internal.common_methods_invocations import op_db

    compared, different = 0, []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op in op_db:
            if (
                dtype not in op.supported_dtypes("cpu")
                or op.has_nondeterministic_output
                or "empty" in op.name
            ):
                continue
            if "lstsq" in op.name:  # its last bits vary from call to call, with no mode at all
                continue
            grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            for sample in itertools.islice(
                op.sample_inputs("cpu", dtype, requires_grad=grad), SAMPLES
            ):
                x = sample.input
                if spoiled:
                    if any(word in op.name for word in NO_NAN) or not isinstance(x, torch.Tensor):
                        break
                    if x.layout == torch.strided and x.numel() and x.dtype == dtype:
                        x.data[(0,) * x.ndim], x.data[(-1,) * x.ndim] = INF, NAN
                guard = finitely.guard("warn", deferred=deferred)
                same = outcome(op, sample, guard) == (expected := outcome(op, sample, EmptyMode()))
                # Some ops return bytes that they never wrote, and so differ from themselves.
                again = (outcome(op, sample, EmptyMode()) for _ in range(10))
                if not same and all(expected == other for other in again):
                    different.append(op.full_name)
                assert guard.sessions()[0].own_fault == "", op.full_name
                compared += 1
    assert not different
    assert compared > 600
