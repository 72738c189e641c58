"""Other libraries' `log_softmax`, each as a call that returns once the result is ready."""

from collections.abc import Callable

import jax
import onnx
import onnxruntime
import torch


def jax_log_softmax(x: torch.Tensor) -> Callable[[], object]:
    compiled, array = jax.jit(jax.nn.log_softmax), jax.numpy.array(x.numpy())
    return lambda: compiled(array).block_until_ready()


def onnx_log_softmax(x: torch.Tensor, out: torch.Tensor) -> Callable[[], object]:
    """With both arrays bound beforehand, so that nothing is allocated or copied."""
    shape, kind = list(x.shape), onnx.TensorProto.FLOAT
    node = onnx.helper.make_node("LogSoftmax", ["x"], ["y"], axis=-1)
    source, result = (onnx.helper.make_tensor_value_info(name, kind, shape) for name in "xy")
    graph = onnx.helper.make_graph([node], "log_softmax", [source], [result])
    model = onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 13)]
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    runtime = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = runtime.io_binding()
    binding.bind_input("x", "cpu", 0, kind, shape, x.data_ptr())
    binding.bind_output("y", "cpu", 0, kind, shape, out.data_ptr())
    return lambda: runtime.run_with_iobinding(binding)
