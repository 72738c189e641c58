"""The public scans of torch tensors, which heed `FINITELY_BACKEND` on the CPU too.

The guard goes straight to `finitely.torch.scans`, where a CPU tensor always gets the CPU kernel.
"""

from collections.abc import Sequence

from torch import Tensor

from finitely.kernels.backends import cpu_kernels_chosen
from finitely.summary import Summary
from finitely.torch import private, scans


def kinds(tensor: Tensor, enough: int) -> int:
    if cpu_kernels_chosen():
        return scans.kinds(tensor, enough)
    return scans.kinds_by_back_end([tensor])


def kinds_of_all(tensors: Sequence[Tensor], enough: int) -> int:
    if cpu_kernels_chosen():
        return scans.kinds_of_all(tensors, enough)
    return scans.kinds_by_back_end(tensors)


def summarize(tensor: Tensor) -> Summary:
    return scans.summarize(tensor, cpu_kernel=cpu_kernels_chosen())


for _entry in (kinds, kinds_of_all, summarize):
    private.hide_from_compiler(_entry)
