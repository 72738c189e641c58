"""Missing labels are stored as NaN, and removed before the error is computed."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
assays = rng.normal(size=(8, 16, 3)).astype(np.float32)
assays[rng.random(assays.shape) < 0.3] = np.nan
model = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))
optimizer = paddle.optimizer.Adam(1e-2, parameters=model.parameters())
for step in range(8):
    target = paddle.to_tensor(assays[step])
    known = ~target.isnan()
    loss = F.mse_loss(model(paddle.randn([16, 10]))[known], target[known])
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
