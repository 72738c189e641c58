"""Makes the CPU kernels use torch's threads."""

import functools

import torch

from finitely.kernels.cpu import threads
from finitely.torch import private


@functools.cache
def share_threads() -> None:
    threads.follow(torch.get_num_threads, private.extension_library())
