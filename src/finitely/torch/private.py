"""The private parts of torch that finitely uses, in one place for the day they change."""

import torch


def extension_library() -> str:
    """The path of torch's compiled module, which is linked to its OpenMP runtime."""
    return str(torch._C.__file__)


def overrides_dispatch(kind: type[torch.Tensor]) -> bool:
    """Whether a subclass computes its own ops, so that its memory may not hold its values."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def sparse_coo_values(tensor: torch.Tensor) -> torch.Tensor:
    """The stored values, duplicates included. The public `values` demands a coalesced tensor."""
    return tensor._values()


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )
