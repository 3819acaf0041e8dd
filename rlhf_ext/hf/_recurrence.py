"""Short convolutions and scans over a prefix tree, by the model's own functions.

In LFM2, Qwen 3.5 and the Mamba 2 hybrids, these are all that mixes positions outside attention.
Their modelling files define them as functions, which get the keyword arguments of the model's call.
Each is wrapped once, and a wrapper that is handed a `TreeRecurrence` runs it over that tree. As in
attention, the tree travels as an argument, and other calls are not affected.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf_ext.hf._batch import upload
from rlhf_ext.hf._gathering import KEYWORD, NotSharedError, take
from rlhf_ext.hf._lanes import Level, chains_with_history, levels_of
from rlhf_ext.hf._rounding import agree
from rlhf_ext.hf._tree import Tree

# A shared stretch of fewer tokens costs less to repeat than another level of calls does.
_SHORTEST_LANE = 32
_SMALLEST_CHUNK = 16  # Of a Triton kernel's matrix products.
# A function's arguments, by position or by keyword.
Arguments = dict[int | str, Any]


class _Scan(NamedTuple):
    """The conventions of one kind of scan. Positions count, as fused kernels have other names."""

    initial_state: str
    wants_final_state: str
    always_returns_a_pair: bool
    ignores_zeros: bool  # Tokens of zeros leave its state as it is.
    values: int  # What it adds to its state.
    fading: tuple[int | str, ...]  # What makes the earlier tokens count for less, unless it is 0.


_DELTA_RULE = _Scan("initial_state", "output_final_state", True, True, 2, ("g",))
_MAMBA_2 = _Scan("initial_states", "return_final_states", False, False, 0, (2, "D"))


class TreeRecurrence:
    """Runs the convolutions and scans of one forward pass over a tree.

    Args:
        is_trial: cut the scans at every branch, and test that they carry a state across a cut.
    """

    def __init__(self, tree: Tree, device: torch.device, is_trial: bool) -> None:
        self._tree, self._device, self._is_trial, self.was_used = tree, device, is_trial, False
        self._chains: dict[int, list[Tensor]] = {}
        self._levels: dict[tuple[float, bool], tuple[list[Level], Tensor]] = {}
        self._tested: set[_Scan] = set()

    def convolve(self, usual: Callable[..., Any], given: Arguments) -> Tensor:
        """Takes and returns `[1, channels, nodes]`."""
        states, weight = given[0], given[1] if 1 in given else given["weight"]
        if states.shape[::2] != (1, self._tree.size):
            raise NotSharedError("its convolution does not run along the tokens")
        self.was_used = True
        reach = (weight.shape[-1] - 1) * given.get("dilation", given.get(4, 1))
        if reach not in self._chains:
            indices = chains_with_history(self._tree, reach)
            self._chains[reach] = [upload(x, self._device) for x in indices]
        nodes, own = self._chains[reach]
        chains = take(_with_zeros(states.squeeze(0).T), nodes).T.unsqueeze(0)
        result = _call(usual, given | {0: chains}).squeeze(0)
        return result.T.index_select(0, own.to(result.device)).T.unsqueeze(0)

    def scan(self, usual: Callable[..., Any], given: Arguments, kind: _Scan) -> Any:
        """Takes and returns `[1, nodes, heads, ...]`."""
        has_state = given.get(kind.initial_state) is not None or given.get(kind.wants_final_state)
        if has_state or not self._is_per_token(given[kind.values]):
            raise NotSharedError("its scan does not run along the tokens from an empty state")
        self.was_used = True
        if self._is_trial and kind not in self._tested:
            self._tested.add(kind)
            if not self._carries_its_state(usual, given, kind):
                raise NotSharedError("its scan does not go on from a given state, with gradients")
        result = self._by_levels(usual, given, kind, 1 if self._is_trial else _SHORTEST_LANE)
        return (result, None) if kind.always_returns_a_pair else result

    def pass_by(self, usual: Callable[..., Any], given: Arguments) -> None:
        """For a kernel that fuses a whole mixer. On None, the mixer runs its steps one by one."""

    def _is_per_token(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.dim() > 2 and x.shape[:2] == (1, self._tree.size)

    def _plan(self, shortest: float, may_pad: bool) -> tuple[list[Level], Tensor]:
        if (key := (shortest, may_pad)) not in self._levels:
            levels, own = levels_of(self._tree, shortest, may_pad)
            moved = [Level(x.shapes, *(upload(i, self._device) for i in x[1:])) for x in levels]
            self._levels[key] = moved, upload(own, self._device)
        return self._levels[key]

    def _by_levels(
        self, usual: Callable[..., Any], given: Arguments, kind: _Scan, shortest: float
    ) -> Tensor:
        levels, own = self._plan(shortest, kind.ignores_zeros)
        tokens = {k: _with_zeros(x.squeeze(0)) for k, x in given.items() if self._is_per_token(x)}
        results, finals = [], list[Tensor]()
        for shapes, nodes, parents in levels:
            sizes = [lanes * length for lanes, length in shapes]
            parts = {key: take(x, nodes).split(sizes) for key, x in tokens.items()}
            initial = finals and take(torch.cat(finals), parents).split([n for n, _ in shapes])
            finals = []
            for at, shape in enumerate(shapes):
                call = given | {key: x[at].unflatten(0, shape) for key, x in parts.items()}
                call[kind.initial_state] = initial[at] if initial else None
                call[kind.wants_final_state] = True
                if "chunk_size" in call:  # A short lane would be padded to a whole chunk.
                    enough = max(1 << (shape[1] - 1).bit_length(), _SMALLEST_CHUNK)
                    call["chunk_size"] = min(call["chunk_size"], enough)
                result, final = _call(usual, call)
                results.append(result.flatten(0, 1))
                finals.append(final)
        joined = torch.cat(results)
        return joined.index_select(0, own.to(joined.device)).unsqueeze(0)

    @torch.enable_grad()
    def _carries_its_state(self, usual: Callable[..., Any], given: Arguments, kind: _Scan) -> bool:
        """Whether cuts change neither results nor gradients, on inputs where nothing fades."""
        given = {k: torch.rand_like(x) if self._is_per_token(x) else x for k, x in given.items()}
        given |= {k: torch.zeros_like(given[k]) for k in kind.fading if given.get(k) is not None}
        values, found = given[kind.values].requires_grad_(), []
        for shortest in (1, math.inf):
            result = self._by_levels(usual, given, kind, shortest)
            (gradient,) = torch.autograd.grad(result.sum(), values)
            found.append([result.detach().flatten(2), gradient.flatten(2)])
        coarsest = torch.bfloat16 if torch.is_autocast_enabled(values.device.type) else values.dtype
        return all(agree(cut, whole, coarsest) for cut, whole in zip(*found, strict=True))


def _with_zeros(tokens: Tensor) -> Tensor:
    return torch.cat([tokens, tokens.new_zeros(1, *tokens.shape[1:])])


def _call(function: Callable[..., Any], given: Arguments) -> Any:
    positional = (x for key, x in given.items() if isinstance(key, int))
    return function(*positional, **{key: x for key, x in given.items() if isinstance(key, str)})


_ON_A_TREE: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": TreeRecurrence.convolve,
    "torch_chunk_gated_delta_rule": functools.partial(TreeRecurrence.scan, kind=_DELTA_RULE),
    "chunk_kimi_delta_attention": functools.partial(TreeRecurrence.scan, kind=_DELTA_RULE),
    "mamba2_chunk_scan": functools.partial(TreeRecurrence.scan, kind=_MAMBA_2),
    "mamba2_split_conv1d_scan_combined": TreeRecurrence.pass_by,
}


def _routed(usual: Callable[..., Any], on_a_tree: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(usual, updated=())
    def routed(*args: Any, **kwargs: Any) -> Any:
        if (tree := kwargs.pop(KEYWORD, None)) is None:
            return usual(*args, **kwargs)
        return on_a_tree(tree, usual, dict(enumerate(args)) | kwargs)

    routed.takes_trees = True  # type: ignore[attr-defined]
    return routed


def route_recurrences(parts: Iterable[nn.Module]) -> bool:
    """Wraps the convolutions and scans in the files that define these modules. False if none."""
    found = False
    for file in {base.__module__ for kind in set(map(type, parts)) for base in kind.__mro__}:
        defined = vars(sys.modules[file]) if file.startswith("transformers.models.") else {}
        for name in _ON_A_TREE.keys() & defined.keys():
            if callable(usual := defined[name]) and not hasattr(usual, "takes_trees"):
                defined[name] = _routed(usual, _ON_A_TREE[name])
            found = found or callable(usual)
    return found
