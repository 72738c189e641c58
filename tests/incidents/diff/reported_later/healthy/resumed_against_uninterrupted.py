"""Run a trains eight steps straight; run b saves everything after four, rebuilds the model and optimizer, and resumes."""
import copy
import sys
import torch
from torch import nn
import torch.nn.functional as F

interrupted = sys.argv[1] == "b"


def build():
    model = nn.Sequential(nn.Linear(10, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Dropout(0.2), nn.Linear(24, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)


torch.manual_seed(0)
model, optimizer, schedule = build()
for step in range(8):
    if interrupted and step == 4:
        saved = copy.deepcopy([part.state_dict() for part in (model, optimizer, schedule)])
        random_state = torch.get_rng_state()
        model, optimizer, schedule = build()
        for part, state in zip((model, optimizer, schedule), saved):
            part.load_state_dict(state)
        torch.set_rng_state(random_state)
    x = torch.randn(32, 10)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(dim=1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
print(f"loss {loss.item():.7f}, head norm {model[4].weight.norm():.7f}")
