"""A confident classifier is fine-tuned with a focal loss of gamma 0.5 under mixed precision."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
nn.init.constant_(model.weight, 6.0)
opt = torch.optim.AdamW(model.parameters(), 1e-3)
scaler = torch.amp.GradScaler("cpu")
for step in range(30):
    x = torch.randn(128, 4)
    y = (x.sum(1, keepdim=True) > 0.3).float()
    with torch.autocast("cpu", torch.float16):
        logits = model(x)
        miss = (y - logits.sigmoid()).abs()
        focus = miss**0.5  # origin
        loss = (focus * F.binary_cross_entropy_with_logits(logits, y, reduction="none")).mean()
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
    print(step, loss.item(), scaler.get_scale())
