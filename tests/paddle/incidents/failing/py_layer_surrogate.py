"""A spiking activation has a hand-written backward that spells out the slope of the sigmoid. It
overflows once a neuron sits far below its threshold."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)


class Spike(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, voltage):
        ctx.save_for_backward(voltage)
        return (voltage > 0).astype("float32")

    @staticmethod
    def backward(ctx, grad):
        (voltage,) = ctx.saved_tensor()
        decay = paddle.exp(-30 * voltage)
        return grad * 30 * decay / (1 + decay) / (1 + decay)


first, second = nn.Linear(10, 24), nn.Linear(24, 2)
optimizer = paddle.optimizer.Adam(0.02, parameters=first.parameters() + second.parameters())
for step in range(24):
    x = paddle.randn([32, 10])
    spikes = Spike.apply(first(x) - 0.5)  # origin
    loss = F.cross_entropy(second(spikes), (x[:, 0] > 0).astype("int64"))
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
