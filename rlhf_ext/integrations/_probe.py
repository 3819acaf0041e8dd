"""Runs a trainer's function and ours on small seeded inputs, and compares all that they do."""

import ast
import contextlib
import copy
import dataclasses
import inspect
import textwrap
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rlhf_ext.integrations._counts import uncounted

Case = dict[str, Any]  # A call's arguments, by name.
_TOLERANCE = 1e-4


@dataclasses.dataclass(frozen=True)
class Probe:
    """A comparison of two functions: their results, gradients and changes to arguments.

    Attributes:
        ours: a result of `or_host`.
        cases: gives calls that reach each option. A tensor that wants a gradient is given one.
        options: all that the trainer's function may read from its `self` or `config`.
        optional: a release in which it differs keeps its own, and is not refused.
        masked_by: the argument outside whose mask the results may differ.
    """

    ours: Any
    theirs: Any
    cases: Callable[[], Iterable[Case]]
    options: Sequence[str] = ()
    optional: bool = False
    masked_by: str | None = None

    def difference(self, device: torch.device | str = "cpu") -> str | None:
        """Says how the two differ on `device`, or returns None if they agree."""
        # A new option would be off in the cases, and then be ignored when it is on.
        if unknown := _options_read(self.theirs) - {*self.options}:
            return f"it reads {min(unknown)}"
        agreed, lacking = 0, []
        with _undisturbed(torch.device(device).type):
            for case in self._calls(device):
                try:
                    expected = self._outcome(self.theirs, case)
                except (ValueError, NotImplementedError) as error:  # It has no such option.
                    lacking.append(error)
                    continue
                except Exception as error:
                    return f"it raised {error!r:.100}"
                try:
                    found = self._outcome(self.ours, case)
                except Exception as error:
                    return f"ours raised {error!r:.100}"
                if len(found) != len(expected) or not all(map(_agree, found, expected)):
                    return "it gives other results on a probe"
                agreed += 1
        return None if agreed > len(lacking) else "it refuses most calls of a probe"

    def extra_results(self) -> int:
        """How many more results the trainer's function returns than ours, if both return tuples."""
        with _undisturbed("cpu"), contextlib.closing(self._calls("cpu")) as calls:
            for case in calls:
                with contextlib.suppress(Exception):  # `difference` reports it.
                    theirs, ours = (f(**_copied(case)) for f in (self.theirs, self.ours))
                    return len(theirs) - len(ours) if type(theirs) is type(ours) is tuple else 0
        return 0

    def _calls(self, device: torch.device | str) -> Generator[Case, None, None]:
        """The cases, with only the arguments that this release takes."""
        binding = self.ours.binding
        for case in self.cases():
            case = {name: _moved(x, device) for name, x in case.items() if name in binding.names}
            yield case
            # A new default may be of a kind that no case has, such as None for a number.
            for omitted in (name for name in binding.new_defaults if name in case):
                yield {name: x for name, x in case.items() if name != omitted}

    def _outcome(self, function: Any, case: Case) -> list[Any]:
        given = _copied(case)
        results = list(_leaves(function(**given)))
        if self.masked_by:
            results = [x * case[self.masked_by] for x in results]
        trained, outputs = (
            [x for x in some if torch.is_tensor(x) and x.requires_grad]
            for some in (case.values(), results)
        )
        if outputs:
            factors = [torch.arange(x.numel()).cos().view_as(x).to(x) for x in outputs]
            results += torch.autograd.grad(outputs, trained, factors, allow_unused=True)
        return [*results, *_leaves(given)]


def _copied(case: Case) -> Case:
    return {name: x.clone() if torch.is_tensor(x) else copy.deepcopy(x) for name, x in case.items()}


def _moved(value: Any, device: torch.device | str) -> Any:
    if not torch.is_tensor(value):
        return value
    return value.detach().to(device).requires_grad_(value.requires_grad)


def _options_read(function: Callable[..., Any]) -> set[str]:
    """The attributes and keys that a function reads from its `self` or its `config`."""
    try:
        found, tree = set(), ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):  # It has no source of its own.
        return set()
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(ast.Name("self" | "config"), name)
                | ast.Subscript(ast.Name("config"), ast.Constant(str(name)))
                | ast.Call(ast.Attribute(ast.Name("config"), "get"), [ast.Constant(str(name)), *_])
                | ast.Call(ast.Name(), [ast.Name("self" | "config"), ast.Constant(str(name)), *_])
            ):
                found.add(name)
    return found - {"get"}


@contextlib.contextmanager
def _undisturbed(kind: str) -> Iterator[None]:
    """Seeds the block, and keeps the caller's modes out of it and its effects from the caller."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(kind, enabled=False),
        torch.device("cpu"),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(),
        uncounted(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def _leaves(value: Any) -> Iterator[Any]:
    """The tensors, numbers, keys and Nones in a nested value."""
    if isinstance(value, SimpleNamespace):
        value = vars(value)
    if isinstance(value, dict):
        value = sorted(value.items())
    if isinstance(value, tuple | list):
        for part in value:
            yield from _leaves(part)
    elif isinstance(value, float) or (hasattr(value, "dtype") and value.dtype != object):
        yield torch.as_tensor(value)
    elif isinstance(value, str | int | None):
        yield value


def _agree(found: Any, expected: Any) -> bool:
    if not (isinstance(found, Tensor) and isinstance(expected, Tensor)):
        return type(found) is type(expected) and found == expected
    if any(
        getattr(found, key) != getattr(expected, key) for key in ("shape", "dtype", "requires_grad")
    ):
        return False
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    sizes = expected.detach().double().nan_to_num(0, 0, 0).abs()
    # In 16 bits a trainer rounds at the size of its largest term.
    wide = expected.element_size() > 2
    error = _TOLERANCE if wide else 4 * torch.finfo(expected.dtype).eps
    scale = (sizes.mean() if wide else sizes.max()).item()
    return torch.allclose(found, expected, rtol=error, atol=error * scale, equal_nan=True)


def tokens(extreme: bool = False) -> SimpleNamespace:
    """A batch of log-probs, `new` and `old`, and of noise, `a`, `b` and `c`, for cases.

    Its `mask` has padding, holes and an empty row. If `extreme`, log-ratios pass every limit.
    """
    shape = (6, 11)
    mask = (torch.rand(shape) < 0.8) & (
        torch.arange(11) < torch.tensor([[11], [9], [0], [4], [7], [11]])
    )
    old = -0.2 - 3 * torch.rand(shape)
    new = (old + 0.7 * torch.randn(shape) + 0.2 * torch.randn(6, 1)).clamp(max=-0.01)
    a, b, c = torch.randn(3, *shape)
    if extreme:
        old[0, :4], new[0, :4] = torch.tensor([[-26.0, -1, -13, -1], [-1, -26, -1, -13]])
        mask[0, :4], a[0, :4] = True, -1
    return SimpleNamespace(mask=mask, new=new.requires_grad_(), old=old, a=a, b=b, c=c)


def logits_and_ids() -> Iterator[tuple[Tensor, Tensor]]:
    """Logits that want a gradient, in 32 bits and in 16, each with an id a position."""
    for dtype in (torch.float32, torch.bfloat16):
        yield (2 * torch.randn(2, 5, 37)).to(dtype).requires_grad_(), torch.randint(37, (2, 5))
