"""The scans on every kind of tensor."""

import warnings
from math import inf, nan

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import finitely
from finitely._core.formats import NAN, NEG_INF, POS_INF
from finitely.torch._scans.host import any_bad, is_plainly_clean, kinds


class Subclass(torch.Tensor):
    pass


def between_nans(x):
    return torch.stack([torch.full_like(x, nan), x], dim=-1)[..., 1]


KINDS_OF_TENSOR = {
    "float16": torch.Tensor.half,
    "bfloat16": torch.Tensor.bfloat16,
    "float64": torch.Tensor.double,
    "float8": lambda x: x.to(torch.float8_e5m2),
    "complex": lambda x: torch.complex(torch.ones_like(x), x),
    "complex32": lambda x: torch.complex(x.half(), torch.ones_like(x).half()),
    "lazy conjugate": lambda x: torch.complex(torch.ones_like(x), -x).conj(),
    "lazy negation": lambda x: torch.complex(torch.ones_like(x), -x).conj().imag,
    "0-d": lambda x: x[2, 5],
    "transposed": torch.Tensor.t,
    "between NaN": between_nans,
    "offset": lambda x: torch.cat([torch.full_like(x, nan), x])[len(x) :],
    "expanded": lambda x: x.expand(1, *x.shape),
    "parameter": torch.nn.Parameter,
    "subclass": lambda x: x.as_subclass(Subclass),
    "wrapper subclass": lambda x: TwoTensor(x, x.clone()),
    "sparse": torch.Tensor.to_sparse,
    "sparse rows": torch.Tensor.to_sparse_csr,
    "sparse blocks": lambda x: x.to_sparse_bsc((2, 2)),
    "mkldnn": torch.Tensor.to_mkldnn,
    "nested": lambda x: torch.nested.nested_tensor([x[:1], x[1:]]),
    "jagged": lambda x: torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged),
}


@pytest.mark.parametrize("name", KINDS_OF_TENSOR)
@pytest.mark.parametrize(("value", "kind"), [(1, 0), (nan, NAN), (inf, POS_INF), (-inf, NEG_INF)])
def test_kinds_of_tensor(name, value, kind):
    x = torch.ones(4, 30)
    x[2, 5] = value
    with warnings.catch_warnings(action="ignore"):
        tensor = KINDS_OF_TENSOR[name](x)
    assert kinds(tensor) == kind
    assert any_bad([torch.ones(3), tensor]) == bool(kind)
    summary = finitely.summarize(tensor)
    assert summary.nan * NAN + summary.pos_inf * POS_INF + summary.neg_inf * NEG_INF == kind


@pytest.mark.parametrize(
    "dtype",
    [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu],
)
def test_float8_types_without_infinity(dtype):
    for value in torch.arange(256, dtype=torch.uint8).view(dtype):
        assert kinds(value) == NAN * value.float().isnan().item()


def freed():
    x = torch.full((8, 8), nan)
    view = x[4:]
    x.untyped_storage().resize_(0)
    return view


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.empty(3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.full((9,), -1),
        lambda: torch.ones(3, dtype=torch.bool),
        lambda: torch.full((3, 3), nan)[:0],
        lambda: torch.empty(3, device="meta"),
        lambda: torch.nn.LazyLinear(3).weight,
        freed,
        fake,
    ],
)
def test_tensors_without_floats_are_finite(make):
    assert kinds(make()) == 0
    assert finitely.all_finite([make()])
    assert finitely.summarize(make()).first_bad is None


def test_inside_a_transform_the_whole_batch_is_scanned():
    seen = []
    torch.vmap(lambda row: seen.append(kinds(row)) or row)(torch.tensor([[1.0], [nan]]))
    torch.func.grad(lambda x: seen.append(kinds(x)) or x.sum())(torch.tensor([inf]))
    assert seen == [NAN, POS_INF]


def test_a_dense_scan_dispatches_no_op():
    class Forbid(TorchDispatchMode):
        def __torch_dispatch__(self, op, *_, **__):
            raise AssertionError(f"{op} was dispatched")

    x = torch.full((600, 600), -inf, requires_grad=True)
    views = [x, x.T, x[:, ::2]]
    with Forbid():
        assert [kinds(view) for view in views] == [NEG_INF] * 3
        assert any_bad(views)


def test_a_model_and_its_optimizer_get_one_answer():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    assert finitely.all_finite(state)
    model[1].running_var[2] = inf
    assert finitely.all_finite(model.parameters())
    summary = finitely.summarize(state)
    assert (summary.first_bad_in, summary.first_bad) == (("model", "1.running_var"), (2,))


def test_a_sparse_summary_counts_absent_zeros_and_gives_the_true_index():
    x = torch.tensor([[0, 0, 4.0], [0, nan, 0]])
    assert finitely.summarize(x.to_sparse_csc()) == finitely.summarize(x)


def test_a_check_inside_compiled_code_still_checks():
    @torch.compile(backend="eager")
    def step(x):
        return finitely.check(x.log(), "log") + 1

    assert step(torch.ones(3)).tolist() == [1, 1, 1]
    with pytest.raises(finitely.NonFiniteError, match="log has 3 NaN"):
        step(-torch.ones(3))


@pytest.mark.parametrize(
    "view", [lambda x: x.permute(2, 0, 1), lambda x: x[:, ::2], lambda x: x[1:, :1].expand(2, 4, 5)]
)
def test_the_guards_quick_scan_reads_just_the_elements_of_a_view(view):
    for index in range(60):
        x = torch.zeros(3, 4, 5)
        x.view(-1)[index] = torch.nan
        assert is_plainly_clean(view(x)) == bool(view(x).isfinite().all())
