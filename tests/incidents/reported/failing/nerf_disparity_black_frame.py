"""A volume renderer exports a disparity frame. Rays that miss the object hit nothing at all."""
import torch
import torch.nn.functional as F

torch.manual_seed(0)
axis, z = torch.linspace(-1, 1, 64), torch.linspace(1, 3, 16)
points = torch.stack(torch.meshgrid(axis, axis, z - 2, indexing="ij"), -1)


@torch.no_grad()
def render(chunk):
    alpha = 1 - torch.exp(-F.relu(1.3 - chunk.norm(dim=-1)))
    through = F.pad(1 - alpha[..., :-1], (1, 0), value=1.0).cumprod(-1)
    weights = alpha * through
    depth = (weights * z).sum(-1) / weights.sum(-1)  # origin
    return depth.clamp_min(1e-10).reciprocal()


disparity = torch.cat([render(chunk) for chunk in points.split(16)])
frame = (disparity / disparity.max()).numpy()
print("frame", frame.shape, "brightness", frame.mean())
