"""The private parts of torch that finitely uses, in one place for the day they change."""

import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.reduction import ForkingPickler
from types import CodeType
from typing import Any, NamedTuple, cast

import torch
from numpy.typing import NDArray


def extension_library() -> str:
    """The path of torch's compiled module, which is linked to its OpenMP runtime."""
    return str(torch._C.__file__)


def overrides_dispatch(kind: type[torch.Tensor]) -> bool:
    """Whether a subclass computes its own ops, so that its memory may not hold its values."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_wrapper(kind: type[torch.Tensor]) -> bool:
    """Whether a subclass runs its ops on plain tensors, unlike those that a tracing mode owns."""
    return overrides_dispatch(kind) and not kind.__module__.startswith("torch._subclasses")


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def sparse_coo_values(tensor: torch.Tensor) -> torch.Tensor:
    """The stored values, duplicates included. The public `values` demands a coalesced tensor."""
    return tensor._values()


def sparse_coo_indices(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._indices()


def device_for_collectives(group: Any) -> str:
    """A type of device that the group's back end takes, the same on every rank."""
    return torch.distributed.distributed_c10d._get_object_coll_device(group)


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


# The guard. Names rather than wrappers, because most of these are called for every op.
TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
HigherOrderOperator = torch._ops.HigherOrderOperator
LossModule = torch.nn.modules.loss._Loss
current_autograd_node = torch._C._current_autograd_node
next_sequence_number = torch._C._autograd._get_sequence_nr
storage_key = torch._C._storage_address  # type: ignore[attr-defined]
inference_mode = torch._C._InferenceMode
without_autocast = torch._C._DisableAutocast
mode_count = torch._C._len_torch_dispatch_stack
mode_at = torch._C._get_dispatch_stack_at
negated_lazily = torch._neg_view
custom_device_type = torch._C._get_privateuse1_backend_name
push_mode = torch._C._push_on_torch_dispatch_stack
tree_leaves = torch.utils._pytree.tree_leaves
tree_map = torch.utils._pytree.tree_map

# Where the guard hooks in: an owner and an attribute.
MODULE_CALL = torch.nn.Module, "_call_impl"
RUN_BACKWARD = torch.autograd, "_engine_run_backward"
WORKER_ERROR = torch._utils.ExceptionWrapper
WORKER_LOOP = torch.utils.data._utils.worker._worker_loop
NEXT_INDICES = torch.utils.data.dataloader._BaseDataLoaderIter, "_next_index"
NEXT_BATCH = torch.utils.data.dataloader._BaseDataLoaderIter, "__next__"
TRACERS: tuple[tuple[Any, str], ...] = (
    (torch._C, "_create_function_from_trace"),
    (torch._C, "_create_function_from_trace_with_dict"),
    (torch._C, "_create_graph_by_tracing"),
    (torch._C.ScriptModule, "_create_method_from_trace"),
    (torch._C.ScriptModule, "_create_method_from_trace_with_dict"),
)
SCRIPTED_CALLS = (torch._C.ScriptFunction, "__call__"), (torch._C.ScriptMethod, "__call__")
COMPILER = "torch._dynamo"


def _address_in_older_torch(tensor: torch.Tensor) -> int:
    if torch._C._has_storage(tensor) and _is_lazy_clone(tensor) and tensor.numel():
        return int(_storage_address(tensor) + tensor.storage_offset() * tensor.itemsize)
    return torch._C.TensorBase.data_ptr(tensor)


_is_lazy_clone = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_storage_address = torch._C._data_address  # type: ignore[attr-defined]
# An address to read from. `data_ptr` would copy a lazy clone, and would call the guard's own hook.
address: Callable[[torch.Tensor], int] = getattr(
    torch._C.TensorBase, "const_data_ptr", _address_in_older_torch
)


def storage_address(tensor: torch.Tensor) -> int:
    """0 if the storage has no memory. This does not copy a lazy clone either."""
    return int(_storage_address(tensor))


class LoaderState(NamedTuple):
    dataset: Any
    drawing: int | None  # the number of the batch that goes to a worker next; None with no workers
    returned: int | None  # that of the batch that came back last
    is_in_order: bool


def loader_state(iterator: Any) -> LoaderState:
    state = vars(iterator)
    returned = state["_rcvd_idx"] - 1 if "_rcvd_idx" in state else None
    return LoaderState(
        state.get("_dataset"), state.get("_send_idx"), returned, state.get("_in_order", True)
    )


class Unobserved:
    """Within this, no dispatch mode, subclass or functorch transform sees an op."""

    __slots__ = ("_guards",)

    def __enter__(self) -> None:
        self._guards = (
            torch._C._DisableTorchDispatch(),
            torch._C._DisableFuncTorch(),
            torch._C.DisableTorchFunction(),
        )
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


@contextmanager
def plain_autograd() -> Iterator[None]:
    """Gradients are on, and no mode or transform of the script's is."""
    with (
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


def cuda_stream_address(index: int) -> int:
    """`torch.cuda.current_stream` builds a Python object, and this is asked for every op."""
    return torch._C._cuda_getCurrentRawStream(index)


def key_of(storage: torch.UntypedStorage) -> int:
    """The `storage_key` of its tensors."""
    return int(storage._cdata)


def children_of(module: torch.nn.Module) -> list[tuple[str, Any]]:
    return list(module._modules.items())


def own_tensors(module: torch.nn.Module, parameters: bool) -> list[tuple[str, torch.Tensor]]:
    """Its own parameters, or its own buffers."""
    named = module._parameters if parameters else module._buffers
    return [(name, tensor) for name, tensor in named.items() if tensor is not None]


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if (base := tensor._base) is None else base


def pop_modes() -> list[Any]:
    """Empty this thread's stack of modes, and return them, the outermost first."""
    return [torch._C._pop_torch_dispatch_stack(None) for _ in range(mode_count())][::-1]


def remove_mode(mode: object) -> None:
    """Take `mode` off this thread's stack, even from beneath modes that were pushed later."""
    for other in pop_modes():
        if other is not mode:
            push_mode(other)


def keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def without_saved_tensor_hooks() -> Any:
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def says_nothing_of_values(error: Exception) -> bool:
    """A checkpoint raises to end its recomputation early."""
    stop = torch.utils.checkpoint._StopRecomputationError
    return isinstance(error, (stop, MemoryError, torch.OutOfMemoryError))


# Dynamo. It must have been imported.
def backend_call() -> tuple[Any, str]:
    """The method that hands a graph to the back end."""
    return importlib.import_module("torch._dynamo.output_graph").OutputGraph, "call_user_compiler"


def is_compiling_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(module and module.in_compiled_autograd_region)


def is_for_export(output_graph: Any) -> bool:
    """Whether what the back end returns will be taken apart or pickled."""
    return bool(output_graph.export or output_graph.package is not None)


def frame_converter() -> tuple[Any, str]:
    """The method that is offered each frame to compile."""
    return torch._dynamo.convert_frame.CatchErrorsWrapper, "__call__"


def known_module_call() -> tuple[Any, str]:
    """If a module is called by this function, Dynamo goes straight to its `forward`."""
    return torch._dynamo.variables.nn_module, "unpatched_nn_module_call_impl"


def skipped_frame(and_callees: bool) -> Any:
    """What that method returns for a frame that is to run as it is."""
    types: Any = torch._dynamo.types
    actions = types.FrameAction
    callees = actions.SKIP if and_callees else actions.DEFAULT
    return types.ConvertFrameReturn(types.FrameExecStrategy(actions.SKIP, callees))


def compiled_call() -> tuple[Any, str]:
    """The function that applies the compiler's stance to each call of compiled code."""
    return torch._dynamo.eval_frame, "_callback_from_stance"


def compiled_code() -> list[CodeType]:
    originals = torch._dynamo.utils.orig_code_map
    made = filter(None, (code() for code in torch._dynamo.convert_frame.output_codes.seen))
    return [originals[code] for code in made if code in originals]


def forget_compiled(code: CodeType) -> None:
    torch._C._dynamo.eval_frame.reset_code(code)


def schema(op: Any) -> torch.FunctionSchema:
    return op._schema  # type: ignore[no-any-return]


def fastest_call(op: Any) -> Callable[..., Any]:
    """The op without its Python wrapper, which a profiler's marks spend most of their time in."""
    return op._op if type(op) is torch._ops.OpOverload or op.namespace == "profiler" else op  # type: ignore[no-any-return]


def has_kernel(op: Any, key: str) -> bool:
    found = getattr(torch._C.DispatchKey, key)
    return bool(torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(found))


def python_kernels(op: Any) -> dict[Any, Callable[..., Any]]:
    """By type of device, if the op was made by `torch.library.custom_op`."""
    definition = torch._library.custom_ops._maybe_get_opdef(op)
    return {} if definition is None else definition._backend_fns


def as_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """`numpy`, without the guard's hook on it."""
    return torch._C.TensorBase.numpy(tensor)


def is_composite(op: Any) -> bool:
    return has_kernel(op, "CompositeImplicitAutograd")


def takes_numbers_as_tensors(namespace: str, name: str) -> bool:
    """Whether Python may call this op with a number where its schema has a tensor."""
    is_listed = namespace == "aten" and torch._C._should_allow_numbers_as_tensors(name)
    return is_listed or namespace == "prims"


def script_builtins() -> dict[int, str]:
    """The functions that TorchScript does not compile, by id, with the op that each stands for."""
    return torch.jit._builtins._get_builtin_table()  # type: ignore[no-any-return]


# Dispatch keys. A set of them is a bit mask here.
def key_mask(names: str) -> int:
    members = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, n)) for n in names.split())
    return functools.reduce(operator.or_, (member.raw_repr() for member in members))


def keys_at_the_call() -> tuple[int, int] | None:
    """The keys that were included and excluded when the running op was called, if one is."""
    try:
        with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
            return _included().raw_repr(), _excluded().raw_repr()
    except RuntimeError:
        return None


def with_keys_on(mask: int) -> AbstractContextManager[None]:
    return torch._C._ForceDispatchKeyGuard(_included(), _excluded() - _key_set(mask))


def tracking_writes() -> AbstractContextManager[None]:
    return torch._C._SetExcludeDispatchKeyGuard(_TRACKING, False)


def is_in_autocast() -> bool:
    """Beneath a dispatch mode, `is_autocast_enabled` is always false."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def is_in_a_mode_of_the_scripts() -> bool:
    """In any thread. The guard's modes are pushed, not entered, so they do not count."""
    return torch.utils._python_dispatch.is_in_torch_dispatch_mode()


_TRACKING = torch._C.DispatchKey.ADInplaceOrView
_included = torch._C._dispatch_tls_local_include_set
_excluded = torch._C._dispatch_tls_local_exclude_set
_key_set = functools.cache(torch._C.DispatchKeySet.from_raw_repr)


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def saved_tensors(node: Any) -> dict[str, torch.Tensor]:
    """What a backward node saved, less what a hook holds: a checkpoint unpacks only once."""
    try:
        return {
            name: tensor
            for name in ("self", "other", "result", "eigenvalues", "S")
            if (raw := getattr(node, f"_raw_saved_{name}", None)) is not None
            and getattr(raw, "unpack_hook", True) is None
            and (tensor := getattr(node, f"_saved_{name}")) is not None
        }
    except RuntimeError:  # the node has freed them, and the engine is summing its gradients
        return {}


def tensor_reducers() -> dict[type, Callable[[Any], Any]]:
    """How multiprocessing pickles each type, tensors among them."""
    return ForkingPickler._extra_reducers  # type: ignore[attr-defined,no-any-return]


_PLAIN_KEYS = key_mask(
    "BackendSelect ADInplaceOrView CPU AutogradCPU AutocastCPU CUDA AutogradCUDA AutocastCUDA"
)


def dispatcher_is_idle(arguments: tuple[object, ...]) -> bool:
    """Whether, autograd aside, an operator would go straight to its kernel: no mode, transform,
    tracer or profiler is on, and no tensor is a subclass or lazy in any way."""
    keys = _included().raw_repr()
    for argument in arguments:
        if type(argument) is torch.Tensor:
            keys |= torch._C._dispatch_keys(argument).raw_repr()
        elif isinstance(argument, torch.Tensor):
            return False
    return not (keys & ~_PLAIN_KEYS or torch._C._autograd._profiler_enabled())


def hide_from_compiler(function: Any) -> Any:
    """`torch.compiler.disable`, but with no import of the compiler and no cost per call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True
    return function


def kernel_of(op: Any, arguments: tuple[object, ...]) -> Callable[..., Any] | None:
    """The op as called from beneath the dispatch modes, on the device of its first tensor."""
    tensor = next((x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)), None)
    if tensor is None or not isinstance(op, torch._ops.OpOverload):
        return None
    beneath = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
    keys = torch._C._dispatch_keys(tensor) & beneath
    return lambda *args, **kwargs: op.redispatch(keys, *args, **kwargs)


def storage_bytes(tensor: torch.Tensor) -> int | None:
    """None for a tensor without a storage of its own, such as a sparse or a functorch one."""
    if not torch._C._has_storage(tensor) or tensor.is_nested:
        return None
    try:
        return tensor.untyped_storage().nbytes()
    except RuntimeError:
        return None


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether it is dense, and its values lie at an address: not so for meta and lazy tensors."""
    return bool(torch._C._has_storage(tensor) and not tensor.is_nested and address(tensor))


# `watch`.
def version(tensor: torch.Tensor) -> int:
    return tensor._version


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def members(modules: list[torch.nn.Module]) -> list[Any]:
    """The class of each, and the names and values of its children and parameters."""
    found: list[Any] = []
    for module in modules:
        found.append(type(module))
        if children := module._modules:
            found += children
            found += children.values()
        if parameters := module._parameters:
            found += parameters
            found += parameters.values()
    return found


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def own_numbers(module: torch.nn.Module) -> dict[str, Any]:
    """The attributes that are Python numbers. A scripted module keeps its own in C++."""
    attributes = vars(module)
    if isinstance(module, torch.jit.ScriptModule):
        names = cast(Any, module)._concrete_type.get_attributes()
        attributes = {name: getattr(module, name) for name in names}
    return {name: value for name, value in attributes.items() if type(value) in (bool, int, float)}


def wrapped_child(module: torch.nn.Module) -> str | None:
    """The name of the child, if the module is only a wrapper for compiling or distributing it."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return "module"
    if "_orig_mod" in module._modules:
        return "_orig_mod"
    return "_fsdp_wrapped_module" if "_fsdp_wrapped_module" in module._modules else None


def replicated_over(module: torch.nn.Module) -> list[Any]:
    """The group of `torch.distributed._composable.replicate`, which is DDP without a wrapper."""
    composable = sys.modules.get("torch.distributed._composable.replicate")
    if composable is None or not isinstance(module, composable.DDP):
        return []
    state = composable.replicate.state(module)
    if state.has_initialized:
        return [state._ddp.process_group]
    if (mesh := state._init_kwargs.get("device_mesh")) is not None:
        return list(mesh.get_all_groups())
    return [state._init_kwargs.get("process_group") or torch.distributed.group.WORLD]


def _fsdp_parameters(module: Any) -> list[Any]:
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [parameter for group in groups if group for parameter in group.fsdp_params]


def fsdp_device(module: Any) -> torch.device | None:
    """Where FSDP1 or FSDP2 gathers the module's parameters, if either manages it."""
    if "_fsdp_wrapped_module" in module._modules:
        return cast(torch.device, module.compute_device)
    return module._get_fsdp_state()._device if hasattr(type(module), "_get_fsdp_state") else None


def sharded_parameters(module: torch.nn.Module) -> dict[int, torch.Tensor]:
    """FSDP's sharded parameters, by the id of their gathered twins."""
    gathered = (p for p in _fsdp_parameters(module) if hasattr(p, "_unsharded_param"))
    return {id(p._unsharded_param): p.sharded_param for p in gathered}


def unreduced_gradient_slots(module: torch.nn.Module) -> list[tuple[object, str]]:
    """Owners and attributes in which FSDP accumulates gradients while it does not reduce them."""
    return [
        slot
        for p in _fsdp_parameters(module)
        if hasattr(p, "_unsharded_param")
        for slot in ((p._unsharded_param, "grad"), (p, "unsharded_accumulated_grad"))
    ]


def displaced_gradients(module: Any) -> dict[int, torch.Tensor | None]:
    """While FSDP1 does not reduce, `grad` is whole and this rank's own. These are the sharded
    gradients that it has put aside, by the id of their parameter."""
    handle = module._handle if "_fsdp_wrapped_module" in module._modules else None
    flat: Any = handle and handle.flat_param
    if flat is None or flat.grad is None or flat.grad.shape == flat.shape:
        return {}
    shard = getattr(flat, "_saved_grad_shard", None)
    if flat._params is None:
        return {id(flat): shard}
    return {
        id(parameter): shard.narrow(0, place.offset_in_shard, place.numel_in_shard)
        if shard is not None and place.in_shard
        else None
        for parameter, place in zip(flat._params, flat._shard_param_infos, strict=True)
    }


def tell_scheduler_of_step(optimizer: Any) -> None:
    """Or it would warn of being stepped first, if the first step is dropped."""
    optimizer._opt_called = True


def has_hooks_after_step(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_post_hooks)


@contextmanager
def scale_of_one(scaler: Any) -> Iterator[None]:
    held = scaler._scale, scaler._init_scale, scaler._growth_tracker
    scaler._scale, scaler._init_scale, scaler._growth_tracker = None, 1.0, None
    try:
        yield
    finally:
        scaler._scale, scaler._init_scale, scaler._growth_tracker = held


def is_accelerated(optimizer: object) -> bool:
    return any(base.__module__ == "accelerate.optimizer" for base in type(optimizer).__mro__)


def reread_step(accelerated: Any) -> None:
    """With a scaler, Accelerate remembers the optimizer's `step`, and puts it back after each."""
    accelerated.__setstate__({})


def held_scale(scaler: Any) -> torch.Tensor | float:
    return cast(
        torch.Tensor | float, scaler._init_scale if scaler._scale is None else scaler._scale
    )


def norms(tensors: list[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    """Of tensors of one device and dtype, in few launches. They are summed in `dtype`."""
    return list(torch._foreach_norm(tensors, 2, dtype=dtype))


def counted_labels(trainer: Any, batch: Any) -> Any:
    """Those that transformers' Trainer counts in `num_items_in_batch`."""
    if "shift_labels" in batch:
        return batch["shift_labels"]
    shifts = getattr(trainer, "_loss_shifts_labels", False)
    return batch["labels"][..., 1:] if shifts else batch["labels"]


def lightning_closures(trainer: Any) -> tuple[object, str]:
    """The owner and name of the method that binds a batch to a forward and backward pass."""
    return trainer.fit_loop.epoch_loop.automatic_optimization, "_make_closure"


def default_group_setter() -> tuple[Any, str]:
    """What `init_process_group` and `destroy_process_group` call."""
    return torch.distributed.distributed_c10d, "_update_default_pg"


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def process_group(group: Any) -> Any:
    """The group that a collective op was given, as a name or boxed for the dispatcher."""
    if isinstance(group, str):
        return torch.distributed.distributed_c10d._resolve_process_group(cast(Any, group))  # type: ignore[attr-defined]
    return (
        torch.distributed.ProcessGroup.unbox(group)
        if isinstance(group, torch.ScriptObject)
        else group
    )


def allows_tf32(for_matmul: bool) -> bool:
    """On CUDA, for a matmul or else a convolution. `allow_tf32` raises if both APIs were used."""
    if not hasattr(torch.backends, "fp32_precision"):  # before torch 2.9
        return bool((torch.backends.cuda.matmul if for_matmul else torch.backends.cudnn).allow_tf32)
    owner: Any = torch.backends.cuda.matmul if for_matmul else torch.backends.cudnn.conv  # type: ignore[attr-defined]
    return bool(owner.fp32_precision == "tf32")


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
