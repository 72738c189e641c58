"""A Score-CAM style heat map is built from activations captured by a hook."""
import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(
    nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(),
    nn.Linear(24, 3),
).eval()
net[0].bias.data[2] = -4.0
seen = []
handle = net[1].register_forward_hook(lambda module, args, out: seen.append(out))
image = torch.rand(1, 1, 64, 64)
with torch.no_grad():
    best = net(image).argmax().item()
    handle.remove()
    maps = seen[0].transpose(0, 1)
    low, high = maps.amin((2, 3), keepdim=True), maps.amax((2, 3), keepdim=True)
    masks = (maps - low) / (high - low)  # origin
    weights = net(image * masks)[:, best].softmax(0)
    heat = torch.einsum("c,cbhw->hw", weights, maps).relu()
print("mean heat", heat.numpy().mean())
