"""Arrays with guard bytes on both sides, so that a stray read or write shows."""

import math

import numpy as np
import torch

# All bits set is a NaN in every float format, and -1 as a class.
_FILL, _WIDTH = 0xFF, 4096


class Fences:
    """Makes the arrays of one call. On leaving, it checks the guard bytes and the inputs."""

    def __init__(self, device="cpu"):
        self._device = device
        self._outputs = []
        self._inputs = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for block in self._outputs:
            assert (block[:_WIDTH] == _FILL).all(), "bytes before an output were written"
            assert (block[-_WIDTH:] == _FILL).all(), "bytes after an output were written"
        for block, before in self._inputs:
            assert torch.equal(block, before), "an input, or bytes beside it, changed"

    def _block(self, size, device=None):
        return torch.full((size + 2 * _WIDTH,), _FILL, dtype=torch.uint8, device=device)

    def empty_array(self, shape, dtype):
        block = self._block(math.prod(shape) * np.dtype(dtype).itemsize)
        self._outputs.append(block)
        return np.ndarray(shape, dtype, block.numpy(), _WIDTH)

    def empty_tensor(self, like, shape, dtype):
        block = self._block(math.prod(shape) * dtype.itemsize, like.device)
        self._outputs.append(block)
        tensor = torch.empty(0, dtype=dtype, device=like.device)
        return tensor.set_(block.untyped_storage(), _WIDTH // dtype.itemsize, shape)

    def array(self, values):
        """A copy with the same strides, and with guard bytes in the gaps between its elements."""
        block, copy = self._copy(values)
        self._inputs.append((block, block.clone()))
        return copy

    def tensor(self, values):
        block = self._copy(values)[0].to(self._device)
        self._inputs.append((block, block.clone()))
        tensor = torch.empty(0, dtype=getattr(torch, values.dtype.name), device=self._device)
        strides = [stride // values.itemsize for stride in values.strides]
        return tensor.set_(
            block.untyped_storage(), _WIDTH // values.itemsize, values.shape, strides
        )

    def _copy(self, values):
        last = sum((n - 1) * stride for n, stride in zip(values.shape, values.strides, strict=True))
        block = self._block(last + values.itemsize if values.size else 0)
        copy = np.ndarray(values.shape, values.dtype, block.numpy(), _WIDTH, values.strides)
        copy[...] = values
        return block, copy
