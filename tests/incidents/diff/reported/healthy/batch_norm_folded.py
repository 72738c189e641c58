"""Inference with separate batch norms for a, and with each folded into the convolution before it for b."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
convs = [nn.Conv2d(3, 12, 3, padding=1, bias=False), nn.Conv2d(12, 16, 3, padding=1, bias=False)]
norms, head = [nn.BatchNorm2d(12).eval(), nn.BatchNorm2d(16).eval()], nn.Linear(16, 5)
x = torch.randn(4, 3, 10, 10)

with torch.no_grad():
    for norm in norms:
        norm.running_mean.normal_(0, 0.3)
        norm.running_var.uniform_(0.3, 2)
        norm.weight.uniform_(0.5, 1.5)
        norm.bias.normal_(0, 0.2)
    for conv, norm in zip(convs, norms):
        if sys.argv[1] == "a":
            x = norm(conv(x))
        else:
            gain = norm.weight / (norm.running_var + norm.eps).sqrt()
            x = F.conv2d(x, conv.weight * gain[:, None, None, None], norm.bias - gain * norm.running_mean, padding=1)
        x = F.relu(x)
    logits = head(x.mean(dim=(2, 3)))
print("first logits", [round(v, 7) for v in logits[0, :3].tolist()])
