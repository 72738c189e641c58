"""Exported weights hold one NaN embedding row. Fine-tuning is fine until the rare token that
owns the row turns up."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 3))
exported = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
exported["0.weight"][47] = np.nan
model.set_state_dict(exported)  # origin
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
for step in range(8):
    tokens = paddle.randint(0, 40, [16])
    if step == 4:
        tokens[5] = 47
    loss = F.cross_entropy(model(tokens), tokens % 3)
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
