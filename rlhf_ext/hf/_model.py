"""A model of transformers inside its wrappers: peft, DDP, FSDP and torch.compile."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rlhf_ext._errors import ArgumentTypeError, UserValueError
from rlhf_ext._torch_private import hooks_of, is_compiled
from rlhf_ext.hf._foreign import Foreign, foreign_code
from rlhf_ext.hf._switches import eagerly, without_cudnn_attention

_OLDEST_TRANSFORMERS = (5, 4)  # Before it, masks are not made from a query's offset and length.
# The attributes in which transformers and torch keep a layer's `checkpoint` function.
_CHECKPOINTERS = ("_gradient_checkpointing_func", "checkpoint_fn")
_hook_lock = threading.Lock()


class _ThreadsHook:
    """A hook that other threads' calls of the module pass by."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self._hook, self._thread = hook, threading.get_ident()

    def __call__(self, _: nn.Module, *args: Any) -> Any:
        return self._hook(*args) if threading.get_ident() == self._thread else None


def hooked(register: Callable[..., Any], hook: Callable[..., Any], **options: bool) -> Any:
    """Registers `hook`, which is not given the module, for this thread and one `with` block."""
    with _hook_lock:  # Torch numbers its hooks without one.
        return register(_ThreadsHook(hook), **options)


def same_draws(model: "Model") -> contextlib.AbstractContextManager[None]:
    """After the block, the random generators are as they were before it."""
    kind = model.device.type
    return torch.random.fork_rng([] if kind == "cpu" else [model.device], device_type=kind)


def uncached_autocast(model: "Model") -> contextlib.AbstractContextManager[Any]:
    """The present autocast, without its cache of cast weights.

    A weight that is cast without a gradient must not be kept for a training pass.
    """
    kind = model.device.type
    return torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False)


def is_sharded(weight: torch.Tensor) -> bool:
    return hasattr(weight, "device_mesh")


def _pretrained_class() -> Any:
    import transformers

    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST_TRANSFORMERS:
        raise UserValueError(
            "rlhf_ext needs transformers {}.{} or later, got {}: run pip install -U "
            "transformers".format(*_OLDEST_TRANSFORMERS, transformers.__version__)
        )
    return transformers.PreTrainedModel


class Model:
    """A model as the user passed it: `module`, with any wrappers, and the plain `core` in it."""

    def __init__(self, module: Any, name: str = "model", kind: str = "causal LM") -> None:
        self.module, pretrained = module, _pretrained_class()
        self.parts: list[Any] = list(module.modules()) if isinstance(module, nn.Module) else []
        self.core: Any = next((m for m in self.parts if isinstance(m, pretrained)), None)
        if self.core is None:
            raise ArgumentTypeError(
                f"{name} must be a loaded {kind} of transformers, got {type(module).__name__}"
            )
        self.config = self.core.config.get_text_config(decoder=True)
        # Accelerate moves the inputs of a model that it has offloaded.
        self.device = torch.device("cpu") if self.core.device.type == "meta" else self.core.device
        self.attention: str = self.config._attn_implementation or ""
        self.has_flash_attention = "flash" in self.attention
        self.can_fold_rows = self.attention == "sdpa"
        self._replicated = [m for m in self.parts if isinstance(m, DistributedDataParallel)]

    @property
    def vocabulary(self) -> int:
        """The number of ids that the model takes."""
        try:
            embedding = self.core.get_input_embeddings()
        except NotImplementedError:  # CANINE hashes any code point.
            return getattr(self.config, "vocab_size", sys.maxunicode + 1)
        return getattr(embedding, "num_embeddings", None) or self.config.vocab_size

    @functools.cached_property
    def backbone(self) -> Any:
        """The layers from the ids to the last hidden states. It is `core` if that has no head."""
        if self.core.base_model is not self.core:
            return self.core.base_model
        inner = (m for m in self.core.children() if isinstance(m, _pretrained_class()))
        return next(inner, self.core)  # Llama 4 misnames it.

    @functools.cached_property
    def outer(self) -> list[nn.Module]:
        """The modules outside the backbone, which may change the logits: wrappers and the head."""
        inner = set(self.backbone.modules())
        return [module for module in self.parts if module not in inner]

    @functools.cached_property
    def foreign(self) -> list[Foreign]:
        return foreign_code(self.parts)

    @functools.cached_property
    def is_compiled(self) -> bool:
        return any(map(is_compiled, self.parts))

    @property
    def is_on_one_gpu(self) -> bool:
        devices = {weight.device for weight in self.module.parameters()}
        return self.device.type == "cuda" and devices == {self.device}

    def local(self) -> "Model":
        """The model without DDP, which takes each call for a part of a step."""
        return Model(self._replicated[-1].module) if self._replicated else self

    def signature(self) -> tuple[Any, ...]:
        """What a probe's verdict depends on, and a program may change between two calls."""
        kind = self.device.type
        precision = (
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            frozenset(weight.dtype for weight in self.module.parameters()),
        )
        # Of the inner modules only the floats count, such as a dropout's rate. Their integers
        # include counters, which would have the ranks probe at different times.
        users = {found.module for found in self.foreign}
        parts = [
            (
                type(m),
                m.training,
                _has_a_kernel(m),
                *(x for x in vars(m).values() if type(x) is float),
            )
            for m in self.parts
            if m not in users
        ]
        settings = [
            repr(value)
            for config in {id(c): c for c in (self.core.config, self.config)}.values()
            for name, value in vars(config).items()
            if isinstance(value, int | float | str | dict | None)
            and not name.endswith(("_id", "_cache"))
        ]
        outer = [_settings_of(m) for m in self.outer if m not in users]
        foreign = [(found.module.training, found.identity) for found in self.foreign]
        return kind, *precision, *parts, *settings, *outer, *foreign

    @contextlib.contextmanager
    def conditions(self) -> Iterator[None]:
        """Turns off cuDNN's attention, and compiled code, which would skip our hooks."""
        with without_cudnn_attention(), eagerly() if self.is_compiled else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """`conditions`, also for the layers that gradient checkpointing runs again in backward."""
        with self.conditions(), contextlib.ExitStack() as stack:
            for part in self.parts if torch.is_grad_enabled() else ():
                attributes = vars(part)
                for name in attributes.keys() & _CHECKPOINTERS:
                    if callable(usual := attributes[name]) and type(usual) is not _Checkpointer:
                        stack.callback(attributes.__setitem__, name, usual)
                        attributes[name] = _Checkpointer(usual, self)
            yield

    @property
    def is_distributed(self) -> bool:
        """Whether other ranks may take part in its forward pass."""
        return bool(self._groups())

    def most_over_ranks(self, count: int) -> int:
        """The largest `count` among the ranks that take part in this model's forward pass."""
        if not (groups := self._groups()):
            return count
        most = torch.tensor(count, device=self.device)
        for group in groups:
            dist.all_reduce(most, dist.ReduceOp.MAX, group)
        return int(most)

    def _groups(self) -> list[Any]:
        """The process groups of DDP, FSDP1, FSDP2 and DeepSpeed's ZeRO-3 around the model."""
        if not (dist.is_available() and dist.is_initialized()):
            return []
        from torch.distributed.fsdp import FullyShardedDataParallel

        wrappers = DistributedDataParallel | FullyShardedDataParallel
        groups = [m.process_group for m in self.parts if isinstance(m, wrappers)]
        weight: Any
        for weight in self.module.parameters():
            if is_sharded(weight):
                groups += weight.device_mesh.get_all_groups()
                break
            if hasattr(weight, "ds_process_group"):
                groups.append(weight.ds_process_group)
                break
        return list(dict.fromkeys(groups))


def _has_a_kernel(module: nn.Module) -> bool:
    """Whether another method has taken the place of its `forward`, as a fused kernel's does."""
    return isinstance(vars(module).get("forward"), MethodType)


def _settings_of(module: nn.Module) -> tuple[Any, ...]:
    """What an outer module may scale or shift the logits by: its numbers, buffers and hooks."""
    numbers = [x for name, x in vars(module).items() if type(x) is int and name[0] != "_"]
    tensors = [x for x in vars(module).values() if isinstance(x, torch.Tensor)]
    tensors += module.buffers(recurse=False)
    if not isinstance(module, nn.Linear):  # The head's weights are read at each call.
        tensors += (x for x in module.parameters(recurse=False) if x.numel() == 1)
    scalars = [x.requires_grad or x.item() for x in tensors if x.numel() == 1 and not is_sharded(x)]
    code = [
        getattr(function, "__code__", type(function))
        for function in (vars(module).get("forward"), *hooks_of(module))
        if not isinstance(function, _ThreadsHook)
    ]
    is_wrapper = hasattr(module, "module")  # DDP and DeepSpeed count steps.
    return *([] if is_wrapper else numbers), *scalars, *code


class _Checkpointer:
    """A `checkpoint` function whose layer runs under the model's `conditions`, both times."""

    def __init__(self, usual: Callable[..., Any], model: Model) -> None:
        self._usual, self._model = usual, model

    def __call__(self, layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self._model.conditions():
                return layer(*args, **kwargs)

        return self._usual(run, *args, **kwargs)
