"""The private parts of Paddle that finitely uses, in one place for the day they change."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core, framework
from paddle.utils import decorator_utils

# The other names that Paddle's functions accept for their arguments, such as `dim` for `axis`.
softmax_aliases = decorator_utils.softmax_param_alias
label_aliases = decorator_utils.ParamAliasDecorator({"label": ["target"]})

byte_offset = Tensor._offset
storage_bytes = Tensor._holder_size
has_memory = Tensor._is_initialized
gradient = Tensor._grad_ivar
stored_rows = Tensor._get_tensor_from_selected_rows
local_shard = Tensor._local_value
mark_as_written = Tensor._bump_inplace_version


def is_auto_casting() -> bool:
    return bool(framework._dygraph_tracer()._amp_level != core.AmpLevel.O0)


@contextmanager
def without_auto_cast() -> Iterator[None]:
    """`auto_cast(enable=False)` would rebuild its lists of ops on every call."""
    tracer = framework._dygraph_tracer()
    level, tracer._amp_level = tracer._amp_level, core.AmpLevel.O0
    try:
        yield
    finally:
        tracer._amp_level = level


def layer_axis(layer: Any) -> int:
    return int(layer._axis)


def model_parallel_group() -> Any:
    """The group that `fleet.init` made for tensor parallelism, if it was called."""
    groups = paddle.distributed.fleet.base.topology._HYBRID_PARALLEL_GROUP
    return groups and groups.get_model_parallel_group()


# The guard. Paddle has no dispatch mode, so each way into its C++ is a place to hook in.
OPS, LEGACY_OPS = paddle._C_ops, paddle._legacy_C_ops
RUN_BACKWARD = core.eager, "run_backward"
ProcessGroup = core.ProcessGroup
RUN_GRAD = core.eager, "run_partial_grad"
FLATTEN_BATCH = [
    (module, "_flatten_batch")
    for module in (paddle.io.dataloader.worker, paddle.io.dataloader.dataloader_iter)
]
RESTORE_BATCH = paddle.io.dataloader.dataloader_iter, "_restore_batch"
TO_TENSOR = paddle.tensor.creation, "_to_tensor_non_static"
GET_ITEM, SET_ITEM, COPY_TO = "_getitem_dygraph", "_setitem_dygraph", "_copy_to"
WORKER_LOOP = paddle.io.dataloader.worker._worker_loop
LEAF_NODE, PY_LAYER_NODE = "GradNodeAccumulation", "GradNodePyLayer_"
PyLayerContext = paddle.autograd.py_layer.PyLayerBackward
StaticFunction = paddle.jit.dy2static.program_translator.StaticFunction
is_converting = paddle.base.dygraph.base.in_to_static_mode


@functools.cache
def argument_names() -> dict[str, list[str]]:
    return dict(OPS.get_core_ops_args_info())


@contextmanager
def plain_autograd() -> Iterator[None]:
    """Eager and with gradients on, whatever the script has chosen."""
    with ExitStack() as stack:
        if not paddle.in_dynamic_mode():
            stack.enter_context(paddle.base.dygraph.guard(paddle.CPUPlace()))
        stack.enter_context(paddle.enable_grad())
        yield


def unconverted(function: Any) -> Callable[..., Any]:
    """What `paddle.jit.to_static` was given."""
    return function._call_dygraph_function  # type: ignore[no-any-return]


def apply_py_layer(layer: type, /, *args: Any, **kwargs: Any) -> Any:
    return vars(core.eager.PyLayer)["apply"].__get__(None, layer)(*args, **kwargs)


_release = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_DecRef", ctypes.pythonapi))


@functools.cache
def _grad_fn_leaks() -> bool:
    leaf = core.eager.Tensor()
    leaf.get_tensor().set([0.0], core.CPUPlace())
    leaf.stop_gradient = False
    node = leaf.grad_fn
    before = sys.getrefcount(node)
    _ = leaf.grad_fn is node
    return node is not None and sys.getrefcount(node) == before + 1


def node_of(tensor: Tensor) -> Any:
    """`grad_fn`, which in Paddle 3.3.1 takes a reference too many and so leaks the whole graph."""
    node = tensor.grad_fn
    if node is not None and _grad_fn_leaks():
        _release(node)
    return node


def call_after(node: Any, hook: Callable[[Any, Any], Any]) -> None:
    """`hook(gradients, upstreams)` runs after the node, and must return `unchanged(gradients)`."""
    node._register_post_hook(hook)


@functools.cache
def _nones(count: int) -> tuple[None, ...]:
    return (None,) * count


def unchanged(gradients: tuple[Any, ...]) -> tuple[None, ...]:
    """Not the gradients themselves: Paddle never frees what a hook returns, and refuses lists."""
    return _nones(len(gradients))


def is_statistic(name: str) -> bool:
    """Paddle keeps the running statistics of batch norm as parameters."""
    return name.rpartition(".")[2] in ("_mean", "_variance")


def parameters_of(optimizer: Any) -> list[Tensor]:
    groups = optimizer._param_groups or ()
    return [
        p for group in groups for p in (group["params"] if isinstance(group, dict) else [group])
    ]


def hyperparameters(optimizer: Any) -> list[dict[str, Any]]:
    def number(value: Any) -> Any:
        return value.item() if isinstance(value, Tensor) else getattr(value, "_coeff", value)

    found, own = [], vars(optimizer)
    decays = own.get("_apply_decay_param_fun") or bool
    for group in optimizer._param_groups or ():
        group = group if isinstance(group, dict) else {"params": [group]}
        options = {name: number(group.get(key, own.get(f"_{key}"))) for name, key in _OPTIONS}
        if options["weight_decay"] is None:
            options["weight_decay"] = number(own.get("regularization")) or 0
        if (first := options.pop("beta1")) is not None:
            options["betas"] = first, options["beta2"]
        options = {name: v for name, v in options.items() if v is not None and name != "beta2"}
        for parameter in group["params"]:
            rate = optimizer.get_lr() * getattr(parameter, "optimize_attr", {}).get(
                "learning_rate", 1
            )
            decay = options["weight_decay"] if decays(parameter.name) else 0
            found.append({**options, "lr": rate, "weight_decay": decay})
    return found


_OPTIONS = [("eps", "epsilon"), ("nesterov", "use_nesterov")]
_OPTIONS += [(name, name) for name in ("beta1", "beta2", "momentum", "weight_decay")]


def optimizer_state(optimizer: Any, parameter: Tensor) -> list[tuple[str, Tensor]]:
    master = getattr(optimizer, "_master_weights", {}).get(parameter.name)
    key = parameter.name if master is None else master.name
    state = [(name, held[key]) for name, held in optimizer._accumulators.items() if key in held]
    return state if master is None else [*state, ("master weight", master)]


def has_master_weights(optimizer: Any) -> bool:
    """They are made in the first step, if `multi_precision` is set."""
    return bool(getattr(optimizer, "_multi_precision", False))


def is_told_to_skip(optimizer: Any) -> bool:
    """A `GradScaler` always calls the optimizer, and sets `found_inf` after an overflow."""
    return bool(optimizer._get_auxiliary_var("found_inf"))


def gradient_clip(optimizer: Any) -> Any:
    return optimizer._grad_clip


def held_scale(scaler: Any) -> Any:
    return scaler._scale


def loss_scale(scaler: Any) -> float:
    return float(scaler._scale.item())


# `watch` and `audit`.
Parameter = framework.EagerParamBase


def unwrapped(model: Any) -> Any:
    return model._layers if isinstance(model, paddle.DataParallel) else model


def buffers_and_statistics(layer: Any) -> list[tuple[str, Tensor]]:
    """Of this layer alone."""
    statistics = [item for item in layer._parameters.items() if is_statistic(item[0])]
    return [item for item in (*layer._buffers.items(), *statistics) if item[1] is not None]


def random_state(device: str) -> list[Any]:
    """As JSON."""
    return [state.__getstate__() for state in paddle.get_rng_state(device)]


def set_random_state(device: str, states: list[Any]) -> None:
    rebuilt = [core.GeneratorState.__new__(core.GeneratorState) for _ in states]
    for state, fields in zip(rebuilt, states, strict=True):
        state.__setstate__(tuple(fields))
    paddle.set_rng_state(rebuilt, device)


def auto_cast_options() -> dict[str, str]:
    tracer = framework._dygraph_tracer()
    return (
        {"level": tracer._amp_level.name, "dtype": tracer._amp_dtype} if is_auto_casting() else {}
    )


@contextmanager
def scale_of_one(scaler: Any) -> Iterator[None]:
    if scaler is None:
        yield
        return
    scale, scaler._scale = scaler._scale, paddle.ones_like(scaler._scale)
    try:
        yield
    finally:
        scaler._scale = scale


def strided_view(
    block: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int
) -> Tensor:
    """`as_strided` counts bytes from the start of the storage, and has no 0-d views."""
    if not shape:
        return block[offset].detach()
    start = byte_offset(block) + offset * block.element_size()
    return block.as_strided(list(shape), list(strides), start).detach()
