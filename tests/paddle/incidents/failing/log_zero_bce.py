"""A hand-written binary cross entropy works until sigmoid rounds to exactly 1."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
x = paddle.randn([128, 4])
y = (x[:, 0] > 0).astype("float32")
model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
optimizer = paddle.optimizer.Adam(0.03, parameters=model.parameters())
for step in range(80):
    p = F.sigmoid(model(x)).squeeze(1)
    log_no = paddle.log(1 - p)  # origin
    loss = -(y * paddle.log(p) + (1 - y) * log_no).mean()
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
