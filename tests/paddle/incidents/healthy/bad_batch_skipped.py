"""One batch gives a NaN loss. The loop notices, clears the gradients and goes on."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = paddle.optimizer.Adam(1e-2, parameters=model.parameters())
for step in range(8):
    x = paddle.randn([8, 4])
    loss = F.mse_loss(model(x), x[:, :1] / float(step != 3))
    loss.backward()
    if loss.isfinite():
        optimizer.step()
    optimizer.clear_grad()
    print(f"step {step} loss {loss.item():.6f}")
