"""Features are stored in half precision. One listing costs more than 65504, long before any
batch uses it."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
scale = paddle.to_tensor([200.0, 8.0, 50000.0])
table = paddle.rand([96, 3]) * scale
table[70, 2] = 120000.0
cache = table.astype("float16")  # origin
model = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 1))
optimizer = paddle.optimizer.Adam(1e-2, parameters=model.parameters())
for step in range(12):
    features = cache[step * 8 : step * 8 + 8].astype("float32") / scale
    loss = F.mse_loss(model(features), features[:, :1])
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
