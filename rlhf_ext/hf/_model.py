"""A model of transformers inside its wrappers: peft, DDP, FSDP and torch.compile."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rlhf_ext._errors import ArgumentTypeError
from rlhf_ext._torch_private import hooks_of, is_compiled

_stance_lock, _hook_lock = threading.RLock(), threading.Lock()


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


def is_sharded(weight: torch.Tensor) -> bool:
    return hasattr(weight, "device_mesh")


class Model:
    """A model as the user passed it: `module`, with any wrappers, and the plain `core` in it."""

    def __init__(self, module: Any, name: str = "model") -> None:
        from transformers import PreTrainedModel

        self.module = module
        self.parts: list[Any] = list(module.modules()) if isinstance(module, nn.Module) else []
        self.core: Any = next((m for m in self.parts if isinstance(m, PreTrainedModel)), None)
        if self.core is None:
            raise ArgumentTypeError(
                f"{name} must be a loaded causal LM of transformers, got {type(module).__name__}"
            )
        self.config = self.core.config.get_text_config(decoder=True)
        # Accelerate moves the inputs of a model that it has offloaded.
        self.device = torch.device("cpu") if self.core.device.type == "meta" else self.core.device
        self.has_flash_attention = "flash" in (self.config._attn_implementation or "")
        self._replicated = [m for m in self.parts if isinstance(m, DistributedDataParallel)]

    @property
    def vocabulary(self) -> int:
        """The number of ids that the model takes."""
        embedding = self.core.get_input_embeddings()
        return getattr(embedding, "num_embeddings", None) or self.config.vocab_size

    def local(self) -> "Model":
        """The model without DDP, which takes each call for a part of a step."""
        return Model(self._replicated[-1].module) if self._replicated else self

    def signature(self) -> tuple[Any, ...]:
        """What a probe depends on and programs change: adapters, hooks, modes and the config."""
        # The wrappers come before the core. Each of them, and the head, may change the logits.
        outer = [*self.parts[: self.parts.index(self.core) + 1], self.core.get_output_embeddings()]
        added = [
            getattr(function, "__code__", type(function))
            for module in outer
            if module is not None
            for function in (vars(module).get("forward"), *hooks_of(module))
            if not isinstance(function, _ThreadsHook)
        ]
        settings = [
            value
            for name, value in vars(self.config).items()
            if isinstance(value, int | float | str | None) and not name.endswith(("_id", "_cache"))
        ]
        parts = [(type(m), m.training, isinstance(m, nn.Dropout) and m.p) for m in self.parts]
        return *parts, *settings, *added

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        """Runs compiled parts eagerly inside the block, as compiled code would skip our hooks."""
        if any(map(is_compiled, self.parts)):
            with _stance_lock, torch.compiler.set_stance("force_eager"):
                yield
        else:
            yield

    def most_over_ranks(self, count: int) -> int:
        """The largest `count` among the ranks that take part in this model's forward pass."""
        groups = [m.process_group for m in self._replicated]
        if weight := next(([w] for w in self.module.parameters() if is_sharded(w)), None):
            groups += weight[0].device_mesh.get_all_groups()
        if not groups:
            return count
        most = torch.tensor(count, device=self.device)
        for group in groups:
            dist.all_reduce(most, dist.ReduceOp.MAX, group)
        return int(most)
