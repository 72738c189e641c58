"""The host's time to launch a Triton scan. Run as `python -m benchmarks.triton_launch`.

It needs no GPU. A stand-in takes the place of the driver: kernels are compiled for sm_90, and a
launch ends where Triton would call its C launcher. So no time includes that call, or the switch of
device.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from finitely._bench.timing import duration, interleaved, print_machine, print_table
from finitely._kernels.triton import scan


@contextlib.contextmanager
def stand_in_driver(launcher: Callable[..., None]) -> Iterator[None]:
    """CPU tensors pass for a GPU's, and `launcher` gets the arguments of each launch."""
    utils = SimpleNamespace(
        load_binary=lambda name, binary, *_: (name, hash(binary), 0, 0, 1024),
        get_device_properties=lambda device: {"max_shared_mem": 1 << 16},
        unload_module=lambda module: None,
    )
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            launcher_cls=lambda source, metadata: launcher,
            utils=utils,
        )
    )
    with mock.patch("finitely.torch._namespace.on_host", lambda x: False):
        yield


@triton.jit
def nothing(log):
    pass


def measure(count: int) -> list[Any]:
    arrays = {slot: torch.empty(100_000) for slot in range(count)}
    log = torch.zeros(count, dtype=torch.int32)
    calls = {"scan": lambda: scan.log_kinds(arrays, log), "bare": lambda: nothing[(1,)](log)}
    return [count, *map(duration, interleaved(calls).values())]


def main() -> None:
    print_machine(1, triton=triton.__version__)
    with stand_in_driver(lambda *arguments: None):
        header = ["Tensors", "A scan's launch", "Triton's launch of a kernel of one argument"]
        print_table(header, map(measure, scan.CAPACITIES))


if __name__ == "__main__":
    main()
