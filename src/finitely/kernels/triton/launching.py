"""Launches a kernel on the device and the current stream of its arrays."""

from typing import Any

import numpy as np
import triton

from finitely.kernels.backends import Array
from finitely.kernels.namespace import namespace_of

INTERPRETED: bool = triton.knobs.runtime.interpret


def launch(kernel: Any, programs: int, beside: Array, *arguments: Any, **options: Any) -> None:
    """`options` are the kernel's constants, and Triton's own such as `num_warps`."""
    xp = namespace_of(beside)
    if xp.on_host(beside) and not INTERPRETED:
        raise ValueError(
            "FINITELY_BACKEND=triton needs tensors on a GPU, got one on the CPU; to run the "
            "kernels in Triton's interpreter, start Python with TRITON_INTERPRET=1"
        )
    if INTERPRETED and not xp.on_host(beside):
        raise ValueError(
            "with TRITON_INTERPRET=1 the Triton back end needs tensors on the CPU, got one on a "
            "GPU; set FINITELY_BACKEND=portable"
        )
    if not programs:
        return
    # With no products fused into sums behind our back, two kernels that spell a formula alike get
    # the same bits from it: a logit must equal the maximum that another kernel made of it.
    # The interpreter computes with NumPy, which would warn of each Inf and NaN.
    with xp.device_of(beside), np.errstate(all="ignore"):
        kernel[(programs,)](*arguments, enable_fp_fusion=False, **options)
