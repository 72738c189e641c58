"""A baseline is kept as a Python float, averaged over the episodes that finished. In one round
none does."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = paddle.optimizer.Adam(1e-2, parameters=model.parameters())
baseline = 0.0
for step in range(8):
    states = paddle.randn([6, 4])
    returns = states[:, 0]
    loss = F.mse_loss(model(states)[:, 0], returns - baseline)
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
    finished = paddle.arange(6) < 4 - step
    recent = returns[finished].mean().item()  # origin
    baseline = 0.9 * baseline + 0.1 * recent
