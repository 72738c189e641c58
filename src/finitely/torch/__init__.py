"""Everything that knows PyTorch. Importing this loads no kernel and registers no operator."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "this part of finitely needs PyTorch; install it with `pip install torch`", name="torch"
    ) from None

from finitely.torch._causal_lm import causal_lm_loss
from finitely.torch.distributed._buckets import BucketCheck
from finitely.torch.distributed.layers import ParallelCrossEntropy
from finitely.torch.layers import CrossEntropyLoss, LogSoftmax, Softmax

__all__ = [
    "BucketCheck",
    "CrossEntropyLoss",
    "LogSoftmax",
    "ParallelCrossEntropy",
    "Softmax",
    "causal_lm_loss",
]
