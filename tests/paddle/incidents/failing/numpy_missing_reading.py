"""Sensor readings are parsed from text by NumPy. One empty cell becomes NaN and reaches the
model in the seventh batch."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
lines = [",".join(f"{value:.3f}" for value in row) for row in rng.normal(size=(80, 5))]
lines[53] = "0.412,-1.300,,0.088,0.950"
table = np.genfromtxt(lines, delimiter=",", dtype=np.float32)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = paddle.optimizer.Adam(1e-2, parameters=model.parameters())
for step in range(10):
    rows = paddle.to_tensor(table[step * 8 : step * 8 + 8])  # origin
    loss = F.mse_loss(model(rows[:, :4]), rows[:, 4:])
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
