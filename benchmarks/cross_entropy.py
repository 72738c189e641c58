"""`cross_entropy` with its backward pass. Run as `python -m benchmarks.cross_entropy`.

A copy is one of the logits into memory that is already in use. Reading them twice and writing a
gradient moves as many bytes as 1.5 copies. `torch.compile` needs a C++ compiler.
"""

import functools
from collections.abc import Callable

import torch
from torch.nn import functional

import finitely
from finitely._bench.timing import (
    duration,
    interleaved,
    peak_extra_bytes,
    print_machine,
    print_table,
    ratio,
)

ROWS, CLASSES = 512, 128256


def step(loss: Callable[..., torch.Tensor], logits: torch.Tensor, target: torch.Tensor) -> None:
    torch.autograd.grad(loss(logits, target), logits)


def compare(dtype: torch.dtype) -> list[list[str]]:
    logits = (torch.randn(ROWS, CLASSES) * 3).to(dtype).requires_grad_()
    target = torch.randint(CLASSES, (ROWS,))
    losses = {
        "finitely": finitely.cross_entropy,
        "eager torch": functional.cross_entropy,
        "`torch.compile`": torch.compile(functional.cross_entropy, dynamic=False),
    }
    rivals = {name: functools.partial(step, loss, logits, target) for name, loss in losses.items()}
    source, room = logits.detach(), torch.empty_like(logits)
    times = interleaved(rivals | {"copy": lambda: room.copy_(source)}, seconds=6, least_rounds=9)
    copy = times.pop("copy")
    return [
        [
            str(dtype).removeprefix("torch."),
            name,
            duration(time),
            ratio(time, times["finitely"]),
            ratio(time, copy),
            ratio(peak_extra_bytes(rivals[name]), logits.nbytes),
        ]
        for name, time in times.items()
    ]


def main() -> None:
    print_machine(torch.get_num_threads(), torch=torch.__version__)
    header = [
        f"{ROWS}×{CLASSES}",
        "Loss",
        "Time",
        "Against ours",
        "In copies",
        "Extra memory, in logits",
    ]
    print_table(
        header, (row for dtype in (torch.float32, torch.bfloat16) for row in compare(dtype))
    )


if __name__ == "__main__":
    main()
