"""An angular loss is accumulated over micro-batches. One cosine is clipped to exactly 1, where
the slope of acos is infinite."""

import paddle
from paddle import nn

paddle.seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = paddle.optimizer.Adam(1e-2, parameters=model.parameters())
for step in range(6):
    optimizer.clear_grad()
    for part in range(3):
        cosine = model(paddle.randn([8, 4])).tanh() * 0.5
        if (step, part) == (3, 1):
            cosine = cosine - cosine.detach() + 1
        paddle.acos(cosine).mean().backward()  # origin
    optimizer.step()
