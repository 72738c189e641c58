"""The ops and the guard on Paddle. Run as `python -m benchmarks.paddle_front_end`."""

import contextlib
import os

import paddle
import paddle.nn.functional as F
from paddle import nn

import finitely
import finitely.paddle
from finitely.benchmarking.timing import duration, interleaved, print_machine, print_table, ratio

ROWS, CLASSES = 512, 32000


def op_rows():
    x, labels = paddle.randn([ROWS, CLASSES]) * 3, paddle.randint(0, CLASSES, [ROWS])

    def with_backward(cross_entropy):
        logits = x.detach()
        logits.stop_gradient = False
        cross_entropy(logits, labels).backward()

    calls = {
        "`log_softmax`": lambda module: module.log_softmax(x),
        "`cross_entropy` with backward": lambda module: with_backward(module.cross_entropy),
    }
    for name, call in calls.items():
        rivals = {m.__name__: lambda m=m, call=call: call(m) for m in (finitely.paddle, F)}
        ours, theirs = interleaved(rivals, seconds=4).values()
        yield name, duration(ours), duration(theirs), ratio(theirs, ours)


@contextlib.contextmanager
def paddles_checker():
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    try:
        yield
    finally:
        paddle.set_flags({"FLAGS_check_nan_inf": False})


def step_row(layers, width, batch, length):
    layer = nn.TransformerEncoderLayer(width, width // 16, 4 * width)
    model = nn.TransformerEncoder(layer, layers)
    optimizer = paddle.optimizer.AdamW(1e-5, parameters=model.parameters())
    inputs, guard = paddle.randn([batch, length, width]), finitely.guard()

    def steps(context, masked):
        with context():
            for _ in range(3):
                causal = paddle.full([length, length], masked).triu(1)
                model(inputs, src_mask=causal).square().mean().backward()
                optimizer.step()
                optimizer.clear_grad()

    rivals = {
        "plain": lambda: steps(contextlib.nullcontext, float("-inf")),
        "guard": lambda: steps(lambda: guard, float("-inf")),
        "flag": lambda: steps(paddles_checker, -1e9),  # it would stop at a mask of -inf
    }
    plain, guarded, flagged = interleaved(rivals, seconds=8).values()
    name = f"{layers} layers, {batch}×{length}×{width}"
    return name, duration(plain / 3), ratio(guarded, plain), ratio(flagged, plain)


def main():
    paddle.seed(0)
    print_machine(int(os.environ["OMP_NUM_THREADS"]), paddle=paddle.__version__)
    print_table([f"{ROWS}×{CLASSES}", "finitely", "Paddle", "Speed-up"], op_rows())
    header = ["`TransformerEncoder` step", "Plain", "Guarded", "`FLAGS_check_nan_inf`"]
    print_table(
        header, (step_row(*size) for size in [(2, 64, 8, 32), (2, 128, 8, 64), (4, 256, 8, 128)])
    )


if __name__ == "__main__":
    main()
