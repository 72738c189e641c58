"""A shadow is the run in higher precision, and the real run does not notice it."""

import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import finitely
from finitely.torch._guard.bound import Call
from finitely.torch._guard.plans import plan_for
from finitely.torch._guard.precision.listener import ShadowRun
from finitely.torch._guard.precision.wider import run_wider
from tests.guard import test_opinfo as opinfo
from tests.guard.support import train
from tests.precision.support import no_harm, rounded


def shadow_of(tensor, guard):
    (session,) = guard._run.sessions()
    with session.framework.unobserved():
        return session.listeners[ShadowRun]._shadows.view(tensor).clone()


def attention(**options):
    def run(x):
        query = x.view(1, 4, 6, 8)
        mask = options.get("attn_mask")
        given = options if mask is None else {"attn_mask": mask.to(x.dtype)}
        key = query[:, :2] if options.get("enable_gqa") else query.flip(1)
        return F.scaled_dot_product_attention(query, key, key.sin(), **given)

    return run


def writes_to_views(x):
    y = x.clone()
    y[::2].mul_(x[1::2])
    y.T[3] = x[:, 0].exp()
    return torch.cat([y, y.flip(0)]).cumsum_(0)


PROGRAMS = {
    "views": writes_to_views,
    "complex": lambda x: torch.view_as_real(torch.fft.rfft(x).conj() * x[:, :5]),
    "foreach": lambda x: torch.stack(torch._foreach_norm(torch._foreach_mul([x, x.exp()], 0.3))),
    "norm": lambda x: F.batch_norm(x, x.new_zeros(8), x.new_ones(8), training=True).tanh(),
    "checkpoint": lambda x: checkpoint(lambda y: (y @ y.T).sin(), x, use_reentrant=False),
    "attention": attention(),
    "causal attention": attention(is_causal=True, scale=0.2),
    "grouped attention": attention(enable_gqa=True),
    "masked attention": attention(attn_mask=torch.full((6, 6), -torch.inf).triu(2)),
    "our loss": lambda x: finitely.cross_entropy(x, torch.arange(24) % 8),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_shadow_is_the_run_in_float64(name):
    def run(x):
        result = PROGRAMS[name](x.requires_grad_())
        return result, *torch.autograd.grad(result.sin().sum(), x)

    exact = torch.randn(24, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    with no_harm() as guard:
        shadows = [shadow_of(one, guard) for one in run(exact.float())]
    for shadow, expected in zip(shadows, run(exact), strict=True):
        torch.testing.assert_close(shadow, expected, rtol=1e-11, atol=1e-11)
    assert guard.checked.unshadowed == {}


def test_a_float8_product_is_shadowed_without_its_rounding():
    left, right, scale = torch.randn(16, 32), torch.randn(16, 32), torch.tensor(0.5)
    with no_harm() as guard:
        packed = left.to(torch.float8_e4m3fn), right.to(torch.float8_e4m3fn).T
        product = torch._scaled_mm(*packed, scale, scale, out_dtype=torch.bfloat16)
        shadow = shadow_of(product, guard)
    torch.testing.assert_close(shadow, left @ right.T / 4)


def test_dropout_uses_the_real_mask():
    with no_harm() as guard:
        x = rounded(256)
        for dropped in (F.dropout(x, 0.5), torch.native_dropout(x, 0.5, True)[0]):
            expected = 2 * shadow_of(x, guard) * (dropped != 0)
            assert torch.equal(shadow_of(dropped, guard), expected)


def test_a_write_that_was_not_seen_is_no_error():
    with no_harm():
        x = rounded(64, dtype=torch.float32)
        with finitely.guard(enabled=False):
            x.mul_(3)
        (x + 1).tolist()
        y = rounded(64, dtype=torch.float32)
        torch.from_dlpack(y).numpy()[:] = 7
        (y + 1).tolist(), y.add_(1).tolist()


def test_a_shadow_dies_with_its_tensor():
    with no_harm() as guard:
        x = rounded(64)
        (session,) = guard._run.sessions()
        values = weakref.ref(session.listeners[ShadowRun]._shadows.find(x).values)
        del x
        gc.collect(0)
        assert values() is None


def test_an_op_with_no_wider_form_is_counted_and_a_custom_op_runs_once():
    calls = []

    @torch.library.custom_op("precision_tests::outside", mutates_args=())
    def outside(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.dtype)
        return torch.from_numpy(x.numpy() * 2)

    with no_harm() as guard:
        torch.linalg.qr(torch.randn(4, 4)), outside(torch.randn(4)), outside(torch.randn(4))
    assert calls == [torch.float32] * 2
    assert guard.checked.unshadowed == {"linalg_qr": 1, "outside": 2}
    assert "3 ops had no wider form: outside, linalg_qr." in guard.checked.line()


def test_odd_writes_and_parameters():
    empty = torch.zeros(0, requires_grad=True)
    optimizer = torch.optim.Adam([empty], lr=torch.tensor(0.1))
    with no_harm():
        x = rounded(4)
        x.expand(3, 4).zero_()
        assert x.tolist() == [0] * 4
        train(optimizer, empty.sum())


def test_flash_attention_on_a_gpu_lines_up_the_last_query_with_the_last_key():
    query, key = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 7, 8)
    plan = plan_for(torch.ops.aten._scaled_dot_product_flash_attention.default)
    call = Call(plan, (query, key, key, 0.0, True), {})
    (result,) = run_wider(call, torch.float64, lambda _: None)
    expected = F.scaled_dot_product_attention(query, key, key, causal_lower_right(3, 7))
    torch.testing.assert_close(result.float(), expected)


def test_a_shadow_is_never_multiplied_in_a_lower_precision(request):
    setting = torch.backends.mkldnn.matmul
    request.addfinalizer(
        functools.partial(setattr, setting, "fp32_precision", setting.fp32_precision)
    )
    setting.fp32_precision = "bf16"
    with no_harm() as guard:
        x = rounded(64, 64)
        wide, product = shadow_of(x, guard).double(), shadow_of(x @ x, guard)
    torch.testing.assert_close(product, (wide @ wide).float(), rtol=1e-6, atol=1e-6)


def test_training_has_the_same_bits_and_random_numbers():
    def trained(context):
        torch.manual_seed(0)
        layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.ReLU(), nn.Linear(16, 1)
        model = nn.Sequential(*layers)
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
        with context:
            torch.manual_seed(1)
            for _ in range(5):
                with torch.autocast("cpu", dtype=torch.float16):
                    loss = model(torch.randn(32, 8)).square().mean()
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
        return [*model.state_dict().values(), torch.get_rng_state()]

    assert all(map(torch.equal, trained(no_harm()), trained(torch.enable_grad())))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("every", [10, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_torchs_own_op_samples_keep_their_bits(every):
    from torch.testing._internal.common_methods_invocations import op_db

    ops = [op for op in op_db if not op.has_nondeterministic_output and "empty" not in op.name]
    for op in ops[::every]:
        for dtype in {torch.float32, torch.bfloat16} & op.supported_dtypes("cpu"):
            for sample in opinfo.one_sample_of(op, dtype) if "lstsq" not in op.name else ():
                guard = finitely.guard("warn", precision=True)
                expected = opinfo.outcome(op, sample, finitely.guard("warn"))
                assert opinfo.outcome(op, sample, guard) == expected, op.full_name
                assert guard.checked.faults == [], op.full_name
