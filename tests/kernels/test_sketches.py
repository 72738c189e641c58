"""The sketch kernels of all three back ends, against their definition in float64."""

from math import inf, nan

import numpy as np
import pytest
import torch

from finitely._diff import sketches as stored
from finitely._kernels import backends, sketches
from finitely._kernels.cpu.sketch import sketch_run
from finitely._kernels.portable import chunks
from finitely._kernels.sketches import BANDS, BUCKETS, FIELDS, LOW, SEGMENTS

TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SHAPES = [(1,), (60,), (1, 61), (62,), (7, 140), (3, 5, 1111)]


def defined(tensor):
    raw = tensor.flatten().to(torch.promote_types(tensor.dtype, torch.float32)).numpy()
    words = raw.view(f"u{raw.itemsize}").astype(np.uint64)
    words = (words ^ (words >> 32) * sketches.FIRST_FACTOR) & 0xFFFFFFFF
    words[np.isnan(raw)] = sketches.QUIET_NAN
    is_extreme = ~((raw > sketches.MASKED) & (raw < inf))
    x = np.where(is_extreme, np.where(raw < 0, -1, 1), raw).astype(float)
    band, width = sketches.blocks_per_band(x.size) * BUCKETS, width_of(tensor)
    runs = [(n * band, min(n * band + band, x.size), 0) for n in range(BANDS)]
    runs += [(0, width, 0), (x.size - width, x.size, x.size - width)]
    out = np.zeros((SEGMENTS, FIELDS))
    for fields, (start, stop, origin) in zip(out, runs, strict=True):
        hashed = 0
        for index in range(start, stop):
            block, bucket = divmod(index - origin, BUCKETS)
            key = sketches.scramble(block) * sketches.scramble(sketches.BUCKET_SEED + bucket)
            fields[bucket] += -x[index] if key >> 31 & 1 else x[index]
            hashed += key * int(words[index] ^ words[index] >> 16)
        own = x[start:stop]
        ends = own.min(initial=inf), own.max(initial=-inf)
        counts = np.isnan(raw[start:stop]).sum(), is_extreme[start:stop].sum()
        fields[BUCKETS:] = own.sum(), abs(own).sum(), *ends, hashed % 2**32, *counts
    return out


def width_of(tensor):
    return tensor.shape[-1] if tensor.ndim > 1 else 0


def on_cpu(tensor):
    out, storage = np.empty((SEGMENTS, FIELDS)), str(tensor.dtype).removeprefix("torch.")
    has_extremes = sketch_run(
        storage, tensor.data_ptr(), tensor.numel(), width_of(tensor), out.ctypes.data
    )
    assert has_extremes == out[:, sketches.EXTREMES].any()
    return out


def on_device(tensor, device):
    out = np.empty((SEGMENTS, FIELDS))
    parts = backends.select_for_scans(device).sketch(tensor.to(device), width_of(tensor))
    sketches.merge(parts.segments, parts.floats.cpu().numpy(), parts.integers.cpu().numpy(), out)
    return out


def assert_same(got, expected):
    np.testing.assert_array_equal(got[:, LOW:], expected[:, LOW:])
    scale = expected[:, [sketches.MAGNITUDE]] + 1e-300
    np.testing.assert_allclose(got[:, :LOW] / scale, expected[:, :LOW] / scale, atol=1e-6)


def sample(shape, dtype, with_extremes=False):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    if with_extremes:
        x.view(-1)[[0, 70, 71, 500, -1]] = torch.tensor([nan, inf, -inf, -1e9, nan]).double()
    return x.to(dtype)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_the_cpu_kernel_follows_the_definition(dtype):
    for x in [*(sample(shape, dtype) for shape in SHAPES), sample((7, 140), dtype, True)]:
        assert_same(on_cpu(x), defined(x))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_the_other_back_ends_give_the_same(dtype, device):
    for x in sample((1,), dtype), sample((7, 140), dtype, True):
        assert_same(on_device(x, device), on_cpu(x))


def test_a_band_may_be_cut_into_pieces(device, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 700)
    monkeypatch.setattr("finitely._kernels.triton.sketch.MIN_TILES", 1)
    x = sample((3, 5, 1111), torch.float32, True)
    assert_same(on_device(x, device), on_cpu(x))


def test_threads_give_the_same_as_one():
    x = sample((600, 1000), torch.float32)
    out = np.empty((SEGMENTS, FIELDS))
    parts = backends.load("portable").sketch(x, 1000)
    sketches.merge(parts.segments, parts.floats.numpy(), parts.integers.numpy(), out)
    assert_same(on_cpu(x), out)


def one_column(x):
    return torch.zeros_like(x).index_fill(1, torch.tensor([5]), 1.0)


@pytest.mark.parametrize("change", [torch.randn_like, torch.ones_like, one_column, torch.clone])
@pytest.mark.parametrize("width", [64, 768, 1000])
def test_the_distance_between_sketches_is_that_between_the_tensors(change, width):
    torch.manual_seed(width)
    x = torch.randn(300, width, dtype=torch.float64) + 2
    y = x + 1e-3 * change(x)
    a, b = stored.fold(np.stack([on_cpu(x), on_cpu(y)]))
    true = ((x - y).norm() / x.norm()).item()
    assert 0.65 < stored.distance(a["sums"], b["sums"]) / true < 1.5


def test_the_hash_tells_one_bit_two_signs_and_the_order():
    x = sample((5000,), torch.float32)
    bit, signs = x.clone(), x.clone()
    bit[4321] = bit[4321].nextafter(torch.tensor(inf))
    signs[[3, 4]] *= -1
    hashes = stored.fold(np.stack([on_cpu(one) for one in (x, bit, signs, x.roll(61))]))["hash"]
    assert len(set(hashes)) == 4
