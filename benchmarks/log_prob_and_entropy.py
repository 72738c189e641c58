"""`log_prob_and_entropy` against eager torch. Run as `python -m benchmarks.log_prob_and_entropy`.

TRL's two functions join the comparison if it is installed.
"""

import ctypes
import functools
import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import finitely
from finitely._bench.timing import (
    duration,
    interleaved,
    peak_extra_bytes,
    print_machine,
    print_table,
    ratio,
)

SHAPE = 4, 64, 128256

Scorer = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def eager(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    log_p = logits.log_softmax(-1)
    return log_p.gather(-1, target[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1)


def trl_scorer() -> Scorer:
    from trl.trainer.utils import entropy_from_logits, selective_log_softmax

    return lambda x, target: (selective_log_softmax(x, target), entropy_from_logits(x))


def forward(scorer: Scorer, logits: Tensor, target: Tensor) -> object:
    with torch.no_grad():
        return scorer(logits, target)


def step(scorer: Scorer, logits: Tensor, target: Tensor) -> object:
    log_prob, entropy = scorer(logits, target)
    return torch.autograd.grad((log_prob + 0.01 * entropy).sum(), logits)


def compare(scorers: dict[str, Scorer], dtype: torch.dtype) -> Iterator[list[str]]:
    logits = (torch.randn(SHAPE) * 3).to(dtype).requires_grad_()
    target = torch.randint(SHAPE[-1], SHAPE[:-1])
    expected = forward(eager, logits.double(), target)
    for scorer in scorers.values():  # loosely, since the others round to bfloat16 as they go
        results = forward(scorer, logits, target)
        torch.testing.assert_close(results, expected, rtol=0.05, atol=0.05, check_dtype=False)
    for work, run in {"forward": forward, "with backward": step}.items():
        rivals = {name: functools.partial(run, s, logits, target) for name, s in scorers.items()}
        times = interleaved(rivals, seconds=3)
        for name, time in times.items():
            ctypes.CDLL(None).malloc_trim(0)  # memory that is reused would not count
            yield [
                f"{str(dtype).removeprefix('torch.')}, {work}",
                name,
                duration(time),
                ratio(time, times["finitely"]),
                ratio(peak_extra_bytes(rivals[name]), logits.nbytes),
            ]


def main() -> None:
    scorers: dict[str, Scorer] = {"finitely": finitely.log_prob_and_entropy, "eager torch": eager}
    versions = {"torch": torch.__version__}
    if importlib.util.find_spec("trl"):
        scorers["TRL"], versions["trl"] = trl_scorer(), importlib.metadata.version("trl")
    print_machine(torch.get_num_threads(), **versions)
    print_table(
        ["×".join(map(str, SHAPE)), "By", "Time", "Against ours", "Extra memory, in logits"],
        (row for dtype in (torch.float32, torch.bfloat16) for row in compare(scorers, dtype)),
    )


if __name__ == "__main__":
    main()
