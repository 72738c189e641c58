"""Unlabelled clips are tagged under no_grad while the model is still in training mode, and one
is silent. Every training loss stays finite."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
model = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1D(12), nn.ReLU(), nn.Linear(12, 2))
optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())
unlabelled = paddle.randn([8, 16, 6])
unlabelled[3, 10] = 0
for step in range(8):
    loss = F.cross_entropy(model(paddle.randn([16, 6])), paddle.randint(0, 2, [16]))
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
    with paddle.no_grad():
        features = paddle.log(unlabelled[step].square())  # origin
        tags = model(features).argmax(axis=1)
