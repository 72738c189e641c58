"""Run b warps features with grid_sample's newer default, though the grid is normalised for aligned corners."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

upgraded = sys.argv[1] == "b"
layout = torch.channels_last if upgraded else torch.contiguous_format
torch.manual_seed(0)
pyramid = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.LeakyReLU(0.1)).to(memory_format=layout)
coarse, refine = (nn.Conv2d(16, 2, 3, padding=1).to(memory_format=layout) for _ in range(2))


def warp(features, flow):
    size = features.shape[-1]
    rows, columns = torch.meshgrid(torch.arange(size), torch.arange(size), indexing="ij")
    grid = 2 * (torch.stack([columns, rows], dim=-1) + flow.permute(0, 2, 3, 1)) / (size - 1) - 1
    if upgraded:
        return F.grid_sample(features, grid, align_corners=False)  # origin
    return F.grid_sample(features, grid, align_corners=True)  # also origin


first = torch.randn(2, 3, 20, 20)
second = first.roll(1, dims=-1)
with torch.no_grad():
    source, target = (pyramid(image.contiguous(memory_format=layout)) for image in (first, second))
    flow = 4 * coarse(torch.cat([source, target], dim=1))
    warped = warp(target, flow)
    flow = flow + refine(torch.cat([source, warped], dim=1))
print(f"feature error {(warped - source).abs().mean():.6f}, flow size {flow.norm(dim=1).mean():.6f}")
