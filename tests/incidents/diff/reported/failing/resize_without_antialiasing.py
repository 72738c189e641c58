"""Run b's serving pipeline shrinks images one by one without antialiasing and then runs the classifier in bf16."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

serving = sys.argv[1] == "b"
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 16, 4, stride=4), nn.GELU(), nn.Flatten(), nn.Linear(16 * 4 * 4, 5)).eval()
ramp = torch.linspace(0, 180, 40)
photos = (ramp + 70 * torch.rand(4, 3, 40, 40)).to(torch.uint8)


def prepare(images):
    images = images.float() / 255
    if serving:
        images = F.interpolate(images, size=(16, 16), mode="bilinear")  # origin
    else:
        images = F.interpolate(images, size=(16, 16), mode="bilinear", antialias=True)  # also origin
    return (images - 0.45) / 0.22


batch = torch.cat([prepare(photo[None]) for photo in photos]) if serving else prepare(photos)
with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16, enabled=serving):
    logits = model(batch)  # also origin
print("first logits", [round(v, 4) for v in logits[0].tolist()])
