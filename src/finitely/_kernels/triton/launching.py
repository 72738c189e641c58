"""Launches a kernel on the device and the current stream of its arrays."""

import functools
import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import triton

from finitely._kernels.backends import Array, CannotLaunch, one_line
from finitely._kernels.namespace import namespace_of

INTERPRETED: bool = triton.knobs.runtime.interpret

# Triton raises a plain RuntimeError for whatever the driver returns, so only the message tells
# an error of the device (no memory, an earlier fault, stream capture, a fork) from lack of support.
_ABOUT_THE_DEVICE = re.compile(
    r"out.of.(\w+.)?memory|device-side assert|illegal (memory|instruction)|misaligned address"
    r"|launch (failure|timed out)|ECC error|hardware (stack error|exception)|device.lost"
    r"|captur(e|ing)\b|forked subprocess|initialization error|busy or unavailable",
    re.IGNORECASE,
)


# A compiled kernel, and the values of its constants in the order of its parameters.
_compiled: dict[Hashable, tuple[Any, list[Any]]] = {}


def launch(
    kernel: Any,
    programs: int,
    like: Array,
    *arguments: Any,
    variant: Hashable = None,
    **options: Any,
) -> None:
    """`options` are the kernel's constants, and Triton's own such as `num_warps`.

    A `variant` must determine the options, and all that Triton notes of the arguments. Later
    launches then skip Triton's search for the compiled kernel, which is most of their time.
    """
    xp = namespace_of(like)
    if xp.on_host(like) != INTERPRETED:
        if INTERPRETED:
            raise CannotLaunch("with TRITON_INTERPRET=1, Triton needs tensors on the CPU")
        raise ValueError(
            "FINITELY_BACKEND=triton needs tensors on a GPU, got one on the CPU; to run the "
            "kernels in Triton's interpreter, start Python with TRITON_INTERPRET=1"
        )
    if not programs:
        return
    if INTERPRETED:
        with np.errstate(all="ignore"):  # NumPy would warn of each Inf and NaN
            kernel[(programs,)](*arguments, **options)
        return
    with xp.device_of(like):
        try:
            _launch_compiled(kernel, programs, like.device, arguments, variant, options)
        except Exception as error:
            if isinstance(error, CannotLaunch) or _is_about_the_device(error):
                raise
            raise CannotLaunch(one_line(error)) from error


def _launch_compiled(
    kernel: Any,
    programs: int,
    device: object,
    arguments: tuple[Any, ...],
    variant: Hashable,
    options: dict[str, Any],
) -> None:
    knobs = triton.knobs
    key = kernel.fn, device, variant, knobs.runtime.debug, knobs.compilation.instrumentation_mode
    if known := _compiled.get(key):
        compiled, constants = known
        compiled[programs, 1, 1](*arguments, *constants)
        return
    _check_architecture(device)
    # Fusion is off so that one formula gives the same bits in every kernel: the backward kernel
    # compares a capped logit with the maximum that the forward kernel stored.
    compiled = kernel[(programs,)](*arguments, enable_fp_fusion=False, **options)
    if variant is not None and compiled is not None:
        _compiled[key] = compiled, [options[name] for name in kernel.arg_names[len(arguments) :]]


@functools.cache
def _check_architecture(device: object) -> None:
    """`device` is the current one. Asked to compile for an old GPU, Triton prints all the PTX."""
    target = triton.runtime.driver.active.get_current_target()
    if target.backend == "cuda" and target.arch < 70:
        raise CannotLaunch(f"{device} is sm_{target.arch}, and Triton needs sm_70 or later")


def _is_about_the_device(error: Exception) -> bool:
    if isinstance(error, triton.errors.TritonError):  # from the compiler, and it may quote our code
        return False
    return isinstance(error, MemoryError) or bool(_ABOUT_THE_DEVICE.search(str(error)))
