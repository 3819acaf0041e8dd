"""The processes of one run, as `accelerate launch` or `torchrun` started them. Often just one."""

import atexit
import contextlib
import datetime
import gc
import importlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from rlhf_ext._runs._launcher import load_in_all_ranks, without_launcher_config

_T = TypeVar("_T")
_SHARED = "_raised_in_all_ranks"
# How long a rank waits for the others' messages. One that dies is noticed at once.
_PATIENCE = datetime.timedelta(days=14)
# Weak, so that the group ends with the default one.
_message_groups: weakref.WeakSet[Any] = weakref.WeakSet()


def _message_group() -> Any:
    """Returns the gloo group that carries Python objects, and in which ranks wait for a slow one.

    NCCL would give up after 10 minutes, and needs GPU memory even to report that none is left.
    """
    if not _message_groups:
        _message_groups.add(distributed.new_group(backend="gloo", timeout=_PATIENCE))
    return next(iter(_message_groups))


def _end_groups() -> None:
    """Destroys the process groups at exit.

    Without that NCCL leaks, and a gloo thread can abort Python's shutdown.
    """
    # The message group first: a rank that waits in it then stops too, and ending NCCL needs all.
    while distributed.is_initialized() and _message_groups:
        distributed.destroy_process_group(_message_groups.pop())
    gc.collect()  # Sockets and threads end with the last reference to their group.
    if distributed.is_initialized():
        distributed.destroy_process_group()
    gc.collect()


class Ranks:
    """This process's place among those of the run, and the messages between them.

    All ranks must call every method in the same order, but for `say`, `share`, `all_raised` and
    `abandon`.
    """

    def __init__(self) -> None:
        self.index, self.count = 0, 1
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            from accelerate import PartialState

            load_in_all_ranks()
            if not distributed.is_initialized():
                # If imported later, it would keep the group for ever, in its default arguments.
                importlib.import_module("torch.distributed.nn")
                atexit.register(_end_groups)
            with without_launcher_config():
                state = PartialState(cpu=self.device.type == "cpu")
            self.index, self.count = state.process_index, state.num_processes
            self.device = state.device if state.device.type != "cpu" else torch.device("cpu")
            _message_group()  # Now, while no rank is busy.
        self.is_main = self.index == 0

    @property
    def group(self) -> Any:
        """The process group of all ranks, or None if there is only one."""
        return distributed.group.WORLD if self.count > 1 else None

    def say(self, text: str) -> None:
        """Prints in the first rank alone."""
        if self.is_main:
            print(text, flush=True)

    def share(self, items: Sequence[_T]) -> Sequence[_T]:
        """Returns this rank's slice of `items`. In rank order, the slices make up the whole."""
        start, end = (len(items) * i // self.count for i in (self.index, self.index + 1))
        return items[start:end]

    def gather(self, value: _T) -> list[_T]:
        """Returns every rank's `value`, in rank order."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        distributed.all_gather_object(values, value, _message_group())
        return values

    def wait(self) -> None:
        """Returns once every rank has called it, however long that takes."""
        self.gather(None)

    def joined(self, items: Iterable[_T]) -> list[_T]:
        """Concatenates the `items` of all ranks, in rank order."""
        return [item for part in self.gather(list(items)) for item in part]

    def sums(self, **values: float) -> dict[str, float]:
        """Sums each keyword's value over all ranks."""
        parts = self.gather(values)
        return {key: sum(part[key] for part in parts) for key in values}

    def offset(self, count: int) -> int:
        """Where this rank's `count` items begin among those of all ranks."""
        return sum(self.gather(count)[: self.index])

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Raises one rank's error from the block in all ranks, so that none waits for ever.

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
        """Whether every rank raised this error. If not, a collective in its handler would hang."""
        return self.count == 1 or _SHARED in vars(error)

    def abandon(self) -> None:
        """Lets this process exit alone: ending NCCL would wait for ranks that wait for this one."""
        if self.device.type == "cuda":
            atexit.unregister(_end_groups)

    def on_main(self, action: Callable[[], _T]) -> _T:
        """Runs `action` in the first rank alone. All ranks get its result, or its error."""
        with self.together():
            result: Any = action() if self.is_main else None
        return self.gather(result)[0]

    def copy_first(self, module: nn.Module) -> None:
        """Copies the first rank's weights of `module` to all ranks."""
        if self.count > 1:
            for weight in module.parameters():
                distributed.broadcast(weight.detach(), 0)

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over all ranks, in place, and returns it."""
        if self.count > 1:
            distributed.all_reduce(tensor)
        return tensor
