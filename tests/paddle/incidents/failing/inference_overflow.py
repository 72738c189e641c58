"""With gradients off, a model predicts the logarithm of a count. One input is far out of range,
and the prediction is printed."""

import paddle
from paddle import nn

paddle.seed(0)


class Counter(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 1, weight_attr=nn.initializer.Constant(1.0))

    def forward(self, x):
        return paddle.exp(self.linear(x))  # origin


model = Counter()
with paddle.no_grad():
    for row in [[0.5, 1.0], [2.0, 0.1], [90.0, 30.0]]:
        print(model(paddle.to_tensor([row])).item())
