"""The built-in LSTM for a against the same recurrence written as a Python loop for b, forward and backward."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
lstm, head = nn.LSTM(8, 20, batch_first=True), nn.Linear(20, 3)
x, labels = torch.randn(6, 9, 8), torch.randint(0, 3, (6,))


def written_out(x):
    h = c = x.new_zeros(len(x), 20)
    outputs = []
    for driven in F.linear(x, lstm.weight_ih_l0, lstm.bias_ih_l0).unbind(1):
        write, keep, candidate, show = (driven + F.linear(h, lstm.weight_hh_l0, lstm.bias_hh_l0)).chunk(4, dim=-1)
        c = keep.sigmoid() * c + write.sigmoid() * candidate.tanh()
        h = show.sigmoid() * c.tanh()
        outputs.append(h)
    return torch.stack(outputs, dim=1)


states = lstm(x)[0] if sys.argv[1] == "a" else written_out(x)
loss = F.cross_entropy(head(states.mean(dim=1)), labels)
loss.backward()
print(f"loss {loss.item():.7f}, recurrent gradient norm {lstm.weight_hh_l0.grad.norm():.8f}")
