"""The loss of a causal language model, with the arguments that transformers passes."""

import torch
from torch import Tensor

from finitely._ops.api import cross_entropy


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor | None,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: object,
) -> Tensor:
    """The loss of each position's logits against the next label, for `model.loss_function`.

    It is the mean, or the sum over `num_items_in_batch`. `shift_labels` replaces `labels`, and is
    not shifted. `kwargs` are ignored: a model passes on whatever its `forward` was given.
    """
    if shift_labels is None:
        if labels is None:
            raise TypeError("causal_lm_loss: expected labels or shift_labels, got neither")
        # Shifting the labels, and not the logits, leaves those contiguous.
        shift_labels = torch.nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    if vocab_size not in (None, logits.shape[-1]):
        raise ValueError(
            f"causal_lm_loss: the last axis of the logits must have length vocab_size "
            f"({vocab_size}), got shape {tuple(logits.shape)}"
        )
    if shift_labels.numel() != logits.shape[:-1].numel():
        raise ValueError(
            f"causal_lm_loss: logits of shape {tuple(logits.shape)} need a label for each "
            f"position, got shape {tuple(shift_labels.shape)}"
        )
    target = shift_labels.to(logits.device).reshape(logits.shape[:-1])
    if num_items_in_batch is None:
        return cross_entropy(logits, target, ignore_index=ignore_index)
    total = cross_entropy(logits, target, ignore_index=ignore_index, reduction="sum")
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(total.device)
    return total / num_items_in_batch
