"""Run b's hand-written lookup scatters its gradient with +=, which keeps one contribution for each repeated index."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

custom = sys.argv[1] == "b"


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, ids):
        ctx.save_for_backward(ids)
        ctx.table_shape = table.shape
        return table[ids]

    @staticmethod
    def backward(ctx, grad):
        (ids,) = ctx.saved_tensors
        table_grad = grad.new_zeros(ctx.table_shape)
        table_grad[ids.flatten()] += grad.flatten(0, 1)  # origin
        return table_grad, None


torch.manual_seed(0)
items = nn.Embedding(120, 12)
tower = nn.Sequential(nn.Flatten(), nn.Linear(4 * 12, 32), nn.SiLU(), nn.Linear(32, 1))
ids, clicked = torch.randint(0, 120, (24, 4)), torch.randint(0, 2, (24, 1)).float()
if custom:
    vectors = Lookup.apply(items.weight, ids)  # also origin
else:
    vectors = items(ids)  # also origin
with torch.autocast("cpu", dtype=torch.bfloat16, enabled=custom):
    logits = tower(vectors)
loss = F.binary_cross_entropy_with_logits(logits.float(), clicked)
loss.backward()
print(f"loss {loss.item():.5f}, table gradient norm {items.weight.grad.norm():.6f}")
