"""`log_softmax` against torch, JAX and ONNX Runtime. Run as `python -m benchmarks.log_softmax`."""

import jax
import onnxruntime
import torch

import finitely
from benchmarks.peers import jax_log_softmax, onnx_log_softmax
from benchmarks.timing import duration, interleaved, print_machine, print_table, ratio

SHAPES = [(1024, 1024), (512, 32000), (512, 128256), (16384, 32)]
# Each library has its own pool, whose threads spin for a while after a call.
TURNS = {"seconds": 5.0, "least_rounds": 9, "warm_up": 0.06}


def new_output(shape: tuple[int, int]) -> list[str]:
    x = torch.randn(shape) * 3
    rivals = {
        "ours": lambda: finitely.log_softmax(x),
        "torch": lambda: torch.log_softmax(x, -1),
        "jax": jax_log_softmax(x),
    }
    ours, *others = interleaved(rivals, **TURNS).values()
    return [name(shape), duration(ours), *(f"{duration(t)} ({ratio(t, ours)})" for t in others)]


def given_output(shape: tuple[int, int]) -> list[str]:
    x, out = torch.randn(shape) * 3, torch.empty(shape)
    rivals = {
        "ours": lambda: finitely.log_softmax(x, out=out),
        "torch": lambda: torch.log_softmax(x, -1, out=out),
        "onnx": onnx_log_softmax(x, out),
        "copy": lambda: out.copy_(x),
    }
    ours, *others, copy = interleaved(rivals, **TURNS).values()
    cells = (f"{duration(t)} ({ratio(t, ours)})" for t in others)
    return [name(shape), duration(ours), *cells, ratio(ours, copy)]


def name(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def main() -> None:
    versions = {module.__name__: module.__version__ for module in (torch, jax, onnxruntime)}
    print_machine(torch.get_num_threads(), **versions)
    print_table(["New output", "finitely", "torch", "jitted JAX"], map(new_output, SHAPES))
    header = ["With `out=`", "finitely", "torch", "ONNX Runtime", "finitely, in copies"]
    print_table(header, map(given_output, SHAPES))


if __name__ == "__main__":
    main()
