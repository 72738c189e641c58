"""A fake quantiser, registered as a custom op with a straight-through gradient, works at
4 and 8 bits under float16 autocast. Then it is tried at 16 bits."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


@torch.library.custom_op("demo::snap", mutates_args=())
def snap(x: torch.Tensor, bits: int) -> torch.Tensor:
    levels = 2**bits - 1
    steps = x * levels  # origin
    return steps.round() / levels


snap.register_autograd(lambda ctx, grad: (grad, None))
body, head = nn.Linear(8, 16), nn.Linear(16, 3)
opt = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.05)
for bits in (4, 8, 8, 16, 16):
    with torch.autocast("cpu", torch.float16):
        hidden = body(torch.randn(16, 8)).clamp(0, 1)
        hidden = snap(hidden, bits)  # also origin
        loss = F.cross_entropy(head(hidden), torch.randint(3, (16,)))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(bits, loss.item())
