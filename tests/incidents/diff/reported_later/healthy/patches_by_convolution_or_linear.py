"""A small vision transformer embeds patches with a strided convolution for a and by cutting and multiplying for b."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

as_product = sys.argv[1] == "b"
torch.manual_seed(0)
patch, head = nn.Conv2d(3, 32, 4, stride=4), nn.Linear(32, 5)
encoder = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, activation="gelu", batch_first=True, norm_first=True)
position = nn.Parameter(0.1 * torch.randn(16, 32))
optimizer = torch.optim.SGD([position, *patch.parameters(), *encoder.parameters(), *head.parameters()], lr=0.05)

for step in range(3):
    images, labels = torch.randn(6, 3, 16, 16), torch.randint(0, 5, (6,))
    if as_product:
        pieces = images.view(6, 3, 4, 4, 4, 4).permute(0, 2, 4, 1, 3, 5).reshape(6, 16, 48)
        tokens = F.linear(pieces, patch.weight.flatten(1), patch.bias)
    else:
        tokens = patch(images).flatten(2).mT
    loss = F.cross_entropy(head(encoder(tokens + position).mean(dim=1)), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.7f}, patch weight norm {patch.weight.norm():.7f}")
