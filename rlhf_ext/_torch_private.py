"""All that is used of torch's private API. Each has no public equal, for the reason beside it."""

import atexit
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad

_PROXY = torch._C._TorchDispatchModeKey.PROXY


def is_recording() -> bool:
    """Whether torch.export, torch.jit.trace or make_fx is recording this call."""
    if torch.compiler.is_compiling():
        # In some releases of torch, `is_exporting()` is true under torch.compile too.
        return torch.compiler._is_exporting_flag
    # `get_proxy_mode()` would import sympy, and `jit.is_tracing()` doubles the cost of this check.
    return torch._C._is_tracing() or torch._C._get_dispatch_mode(_PROXY) is not None


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is active. Torch offers no way to ask."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_fake(tensor: Tensor) -> bool:
    """Whether `tensor` has a shape but no values. Its class has no public name."""
    return isinstance(tensor, FakeTensor)


def apply(function: type[torch.autograd.Function], *arguments: object) -> Any:
    """Calls `function.apply`, skipping its handling of torch.func.

    That costs microseconds, and calls under torch.func never get here.
    """
    if torch.compiler.is_compiling():
        return function.apply(*arguments)
    return super(torch.autograd.Function, function).apply(*arguments)  # type: ignore[misc]


def owns_last_saved(ctx: Any, upstream: Tensor) -> bool:
    """Whether this backward may overwrite its last saved tensor. Autograd keeps that to itself."""
    # Under vmap over backward, or with retain_graph, it is needed more than once.
    if torch._C._functorch.is_legacy_batchedtensor(upstream) or is_transformed():
        return False
    # What a saved-tensor hook hands back is the hook's memory, which it may use again.
    hooked = ctx._raw_saved_tensors[-1].unpack_hook is not None
    return not (hooked or torch._C._autograd._get_current_graph_task_keep_graph())


def process_group_named(name: str) -> Any:
    """The process group with that `group_name`. A custom op can take a group only by its name."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def release_at_exit(mesh: Any) -> None:
    """Lets a mesh's process groups end before Python does. Torch's caches keep a mesh for ever."""
    atexit.register(getattr(mesh, "_pg_registry", {}).clear)


@contextlib.contextmanager
def staying_whole(module: Any) -> Iterator[None]:
    """Gathers an FSDP2 module's own weights for the block. Its setting for that has no getter."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [
        *filter(None, [state._fsdp_param_group])
    ]
    was_whole = all(group.is_unsharded for group in groups)
    settings = [group.post_forward_mesh_info for group in groups]
    module.unshard()
    for group in groups:
        group.post_forward_mesh_info = None
    try:
        yield
    finally:
        # A root learns in its first pass that it is one, and by default then stays whole.
        if not (state._is_root and state._auto_reshard_after_forward):
            for group, setting in zip(groups, settings, strict=True):
                group.post_forward_mesh_info = setting
        if not was_whole:
            module.reshard()


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether this processor has products in that 16-bit dtype. Torch 2.10 has no public way."""
    if dtype == torch.float16:
        return torch.cpu._is_amx_fp16_supported()
    has_units = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    # oneDNN makes the products, and may be held to older instructions.
    return has_units and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether the module or its `forward` is compiled. Only Dynamo's own attributes say so."""
    own = vars(module)
    return own.get("_compiled_call_impl") is not None or (
        "_orig_mod" in module._modules or hasattr(own.get("forward"), "_torchdynamo_orig_callable")
    )


def global_hooks() -> list[Any]:
    """The hooks around every module's forward, which torch does not list."""
    module = torch.nn.modules.module
    return [*module._global_forward_pre_hooks.values(), *module._global_forward_hooks.values()]


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """The hooks before and after a module's forward, which torch does not list."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
