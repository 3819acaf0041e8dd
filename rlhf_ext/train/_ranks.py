"""The processes of one run, as `accelerate launch` or `torchrun` started them. Often just one."""

import atexit
import contextlib
import gc
import importlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

_T = TypeVar("_T")
_SHARED = "_raised_in_all_ranks"


def _leave_group() -> None:
    """A gloo thread that frees a tensor while Python shuts down aborts the process."""
    if distributed.is_initialized():
        distributed.destroy_process_group()
    gc.collect()  # The threads end with the last reference to the group.


class Ranks:
    """All must call every method but `share` and `all_raised`, in the same order."""

    def __init__(self) -> None:
        self.index, self.count = 0, 1
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            from accelerate import PartialState

            if self.device.type == "cpu" and not distributed.is_initialized():
                # If imported later, it would keep the group for ever, in its default arguments.
                importlib.import_module("torch.distributed.nn")
                atexit.register(_leave_group)
            state = PartialState(cpu=self.device.type == "cpu")
            self.index, self.count = state.process_index, state.num_processes
            self.device = state.device if state.device.type != "cpu" else torch.device("cpu")
        self.is_main = self.index == 0

    @property
    def group(self) -> Any:
        return distributed.group.WORLD if self.count > 1 else None

    def share(self, items: Sequence[_T]) -> Sequence[_T]:
        """This rank's part. In the order of the ranks, the parts make up the whole."""
        start, end = (len(items) * i // self.count for i in (self.index, self.index + 1))
        return items[start:end]

    def gather(self, value: _T) -> list[_T]:
        if self.count == 1:
            return [value]
        from accelerate.utils import gather_object

        return list(gather_object([value]))

    def joined(self, items: Iterable[_T]) -> list[_T]:
        return [item for part in self.gather(list(items)) for item in part]

    def sums(self, **values: float) -> dict[str, float]:
        parts = self.gather(values)
        return {key: sum(part[key] for part in parts) for key in values}

    def offset(self, count: int) -> int:
        """Where this rank's `count` items begin among those of all ranks."""
        return sum(self.gather(count)[: self.index])

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """An error in one rank is raised in all, so that none waits for it for ever.

        The ranks must not wait for each other inside.
        """
        try:
            yield
        except Exception as error:
            self.gather(f"process {self.index} stopped: {error}")
            vars(error)[_SHARED] = True
            raise
        for message in self.gather(""):
            if message:
                vars(theirs := ChildProcessError(message))[_SHARED] = True
                raise theirs

    def all_raised(self, error: BaseException) -> bool:
        """Only then may a handler call on the other ranks."""
        return self.count == 1 or _SHARED in vars(error)

    def on_main(self, action: Callable[[], _T]) -> _T:
        """Runs in the first rank alone. All get its result, or its error."""
        with self.together():
            result: Any = action() if self.is_main else None
        return self.gather(result)[0]

    def copy_first(self, module: nn.Module) -> None:
        if self.count > 1:
            for weight in module.parameters():
                distributed.broadcast(weight.detach(), 0)

    def sum_gradients(self, weights: Sequence[Tensor]) -> None:
        """Not DDP: it regroups its sums after one pass, so a resumed run would round otherwise."""
        if self.count == 1:
            return
        # A rank's rows may miss an expert that another's use.
        used = torch.tensor([w.grad is not None for w in weights], device=self.device).int()
        distributed.all_reduce(used)
        pending = []
        for weight, users in zip(weights, used.tolist(), strict=True):
            if users:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                pending.append(distributed.all_reduce(weight.grad, async_op=True))
        for work in pending:
            work.wait()
