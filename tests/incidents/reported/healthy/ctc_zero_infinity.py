"""CTC losses of unalignable clips are infinite; they are counted, and zeroed for training."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 6)
opt = torch.optim.Adam(model.parameters(), 0.01)
for step in range(6):
    logp = model(torch.randn(8, 3, 4)).log_softmax(-1)
    rest = torch.randint(1, 6, (3, 4)), [8, 2, 8], [3, 4, 2]
    with torch.no_grad():
        hopeless = F.ctc_loss(logp, *rest, reduction="none").isinf().sum().item()
    loss = F.ctc_loss(logp, *rest, zero_infinity=True)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, hopeless, loss.item())
