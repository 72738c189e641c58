"""Compiles the kernels for a GPU that is not here, and prints what came out as JSON.

The real launchers run on tensors without memory, so each kernel is specialized as it would be on
the device. Run as `python -m tests.kernels.triton.ahead_of_time sm_90 [CALL ...]`.
"""

import contextlib
import functools
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from finitely._kernels.backends import STATISTICS, Layout, Objective, load
from finitely.torch._ops.buffers import working_type

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
backend = load("triton")


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def softmax(layout, dtype, log):
    x = empty(*layout, dtype=dtype)
    backend.softmax(x, layout, log, x)
    backend.softmax_backward(x, x, layout, log, x)


def loss(layout, dtype, target="hard", weight=False, **options):
    x = empty(*layout, dtype=dtype)
    statistics = empty(STATISTICS, layout.rows, dtype=working_type(x))
    row = statistics[0]
    targets = {"hard": empty(layout.rows, dtype=torch.int64), "soft": x, None: None}
    weights = empty(layout.classes, dtype=row.dtype) if weight else None
    objective = Objective(layout.classes, targets[target], target == "soft", weights, **options)
    of_loss, of_logsumexp = (row, row if options else None) if target else (None, row)
    backend.cross_entropy(x, objective, layout, of_loss, row, statistics)
    backend.cross_entropy_backward(x, objective, layout, statistics, of_loss, of_logsumexp, x)


def entropy(layout, dtype, has_entropy_gradient=True):
    x = empty(*layout, dtype=dtype)
    row = empty(layout.rows, dtype=working_type(x))
    arguments = x, Objective(layout.classes, empty(layout.rows, dtype=torch.int64)), layout, 0.7
    backend.entropy(*arguments, *[row] * 5)
    backend.entropy_backward(*arguments, *[row] * 4, row if has_entropy_gradient else None, x)


def scan(count, dtype):
    arrays = {}
    for slot in range(count):
        arrays[slot] = empty(100_000, dtype=dtype)
        arrays[slot].data_ptr = arrays[slot].const_data_ptr = lambda: 0x7F00_0000_0000
    backend.log_kinds(arrays, empty(count, dtype=torch.int32))


def summarize(size, dtype):
    with mock.patch("finitely._kernels.tallies.summary_of_parts"):
        backend.summarize(empty(size, dtype=dtype))


EVERYTHING = {"weight": True, "label_smoothing": 0.1, "softcap": 30.0}
# Between them, these take every branch that is decided when a kernel is compiled.
CALLS = {
    "whole rows": lambda: softmax(Layout(4096, 4096, 1), F32, log=True),
    "long rows": lambda: softmax(Layout(1 << 15, 131072, 1), BF16, log=False),
    "one long row": lambda: softmax(Layout(1, 50257, 1), F32, log=True),
    "wide pieces": lambda: softmax(Layout(4, 1 << 18, 1), BF16, log=True),
    "widest pieces": lambda: softmax(Layout(4, 1 << 19, 1), BF16, log=True),
    "long rows of float64": lambda: softmax(Layout(3, 32000, 1), F64, log=False),
    "rows that are read twice": lambda: softmax(Layout(2, 1 << 20, 1), F32, log=False),
    "entropy": lambda: entropy(Layout(8192, 151936, 1), BF16),
    "short entropy": lambda: entropy(Layout(2, 11, 35), F64, False),
    "long smoothed loss": lambda: loss(Layout(2, 50257, 1), F32, **EVERYTHING),
    "inner axis": lambda: softmax(Layout(8, 21, 1000), F16, log=True),
    "one element": lambda: softmax(Layout(1, 1, 1), F64, log=False),
    "plain loss": lambda: loss(Layout(8192, 128256, 1), BF16),
    "every option": lambda: loss(Layout(35, 517, 1), F32, **EVERYTHING),
    "soft": lambda: loss(Layout(2, 11, 35), F64, "soft", **EVERYTHING),
    "one label": lambda: loss(Layout(1, 1, 1), F16, weight=True, softcap=5.0, ignore_index=1),
    "logsumexp": lambda: loss(Layout(100, 7, 3), F32, None),
    "scan of one": lambda: scan(1, BF16),
    "scan of few": lambda: scan(3, F64),
    "scan of many": lambda: scan(32, F32),
    "scan without Inf": lambda: scan(1, torch.float8_e4m3fn),
    "sketch": lambda: backend.sketch(empty(1 << 32, dtype=BF16), 4096),
    "sketch of one": lambda: backend.sketch(empty(1, dtype=F64), 0),
    "summary": lambda: summarize(1 << 32, BF16),
    "summary of one": lambda: summarize(1, F64),
}


@contextlib.contextmanager
def compiling_for(target):
    """Within this, a launch compiles its kernel and adds it to the list, and runs nothing."""
    compiled, run = [], JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        launch = options["grid"][0], getattr(arguments[0], "blocks", None)
        compiled.append((run(kernel, *arguments, warmup=True, **options), *launch))

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch("finitely.torch._namespace.device_of", contextlib.nullcontext),
    ):
        yield compiled


def describe(kernel, programs, blocks):
    find = functools.partial(re.findall, string=kernel.asm.get("ptx") or kernel.asm["amdgcn"])
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            tool = triton.knobs.nvidia.cuobjdump.path
            usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
        registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
        vector_bytes = 16 * len(find(r"ld\.global\S*\.(?:v4\.b32|v2\.b64)"))
    else:
        [registers] = find(r"\.vgpr_count:\s+(\d+)")
        [spilled] = find(r"\.private_segment_fixed_size:\s+(\d+)")
        vector_bytes = 4 * sum(map(int, find(r"_load_dwordx([24]) v")))
    return {
        "name": kernel.name,
        "target": kernel.metadata.target.backend,
        "programs": programs,
        "blocks": blocks,
        "threads": kernel.metadata.num_warps * kernel.metadata.warp_size,
        "shared": kernel.metadata.shared,
        "registers": int(registers),
        "spilled": int(spilled),
        "vector_bytes": vector_bytes,
        "float64": bool(find(r"[._]f64")),
        "loops": kernel.asm["ttir"].count("scf.for"),
        "asserts": "tt.assert" in kernel.asm["ttir"],
    }


def main(target, *names):
    results = {}
    with compiling_for(TARGETS[target]) as compiled:
        for name in names or CALLS:
            CALLS[name]()
            results[name] = [describe(*launch) for launch in compiled]
            compiled.clear()
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
