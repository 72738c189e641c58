"""Camera rotations are refined with vmap(grad(...)). One of them starts at the identity."""
import torch
from torch.func import grad_and_value, vmap

torch.manual_seed(0)


def error(turn, cloud, seen):
    angle = torch.sqrt(turn.dot(turn))  # origin
    axis = (turn / (angle + 1e-6)).expand_as(cloud)
    along = axis * (axis * cloud).sum(-1, keepdim=True)
    moved = along + (cloud - along) * angle.cos() + torch.linalg.cross(axis, cloud) * angle.sin()
    return (moved - seen).square().mean()


cloud = torch.randn(20, 3)
views = cloud + 0.1 * torch.randn(3, 20, 3)
turns = 0.2 * torch.randn(3, 3)
turns[0] = 0
for step in range(8):
    slopes, errors = vmap(grad_and_value(error), in_dims=(0, None, 0))(turns, cloud, views)
    turns = turns - 0.1 * slopes
    print(step, errors.tolist())
