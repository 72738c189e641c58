"""Run b's serving path passes decoded BGR frames to a network that is validated on RGB."""
import sys
import numpy as np
import torch
from torch import nn

serving = sys.argv[1] == "b"
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 12, 3, stride=2), nn.ReLU(), nn.Conv2d(12, 16, 3, stride=2), nn.ReLU(),
                      nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)).eval()
mean, spread = torch.tensor([0.48, 0.45, 0.41]).view(3, 1, 1), torch.tensor([0.23, 0.22, 0.23]).view(3, 1, 1)
decoded = np.random.default_rng(0).integers([0, 40, 120], [110, 200, 256], (4, 24, 24, 3)).astype(np.uint8)


def prepare(frames):
    if serving:
        pixels = np.ascontiguousarray(frames)  # origin
    else:
        pixels = np.ascontiguousarray(frames[..., ::-1])  # also origin
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2).float() / 255  # also origin
    return (images - mean) / spread


with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16, enabled=serving):
    logits = model(prepare(decoded))
print("mean logits", [round(v, 4) for v in logits.float().mean(dim=0).tolist()])
