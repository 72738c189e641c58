"""AdamW is given an epsilon of 0, and one input feature is always 0, so its weights get no
gradient."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
model = nn.Linear(4, 1)
optimizer = paddle.optimizer.AdamW(1e-2, epsilon=0.0, parameters=model.parameters())
for step in range(4):
    x = paddle.randn([16, 4])
    x[:, 2] = 0
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()  # origin
    print(f"step {step} loss {loss.item():.6f}")
