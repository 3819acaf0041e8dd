"""Attention over a prefix tree that is laid out as one row, by the model's own attention function.

A model asks transformers for a mask, and hands that to the attention function that it looks up.
Inside `masking` it gets a `TreeMask`, and a function that is handed one runs block by block. So the
tree travels as an argument: it is still there when checkpointing runs a layer again, another
thread never sees it, and the model is not changed.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlhf_ext.hf._batch import upload
from rlhf_ext.hf._blocks import MOST_QUERIES, Block, groups_of, own_queries
from rlhf_ext.hf._gathering import KEYWORD, NotSharedError, take
from rlhf_ext.hf._switches import without_cudnn_attention
from rlhf_ext.hf._tree import Tree

# Makes a mask, given the function that would usually make it and that function's arguments.
MaskMaker = Callable[..., Any]
# Is given each layer's keys and values, as `[heads, nodes, width]`.
Keep = Callable[[Tensor, Tensor], object]
_maker = contextvars.ContextVar[MaskMaker | None]("maker", default=None)


class TreeAttention:
    """The `MaskMaker` of one forward pass over a tree.

    Args:
        can_fold: the attention function goes by a boolean mask alone.
    """

    def __init__(self, tree: Tree, blocks: list[Block], can_fold: bool, keep: Keep | None) -> None:
        self._tree, self._blocks, self._can_fold, self._keep = tree, blocks, can_fold, keep
        self.was_used = False

    def __call__(self, usual: Callable[..., Any], **options: Any) -> "TreeMask":
        unusual = options.get("use_vmap") or "allow_is_bidirectional_skip" in options
        if unusual or options["kv_length"] != self._tree.size:
            raise NotSharedError("its mask is not a causal rule over the tokens' positions")
        masks = _Masks(usual, options)
        groups = groups_of(self._tree, self._blocks, masks.is_needed, self._can_fold)
        return TreeMask(self, [_Calls(self._tree, groups, masks, torch.device(options["device"]))])

    def attend(
        self,
        usual: Callable[..., Any],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: "TreeMask",
        *others: Any,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """Takes `[1, heads, nodes, width]` thrice, and returns `[1, nodes, heads, width]`."""
        options.pop("position_ids", None)  # Flash attention would take them for packed rows.
        options.pop(KEYWORD, None)
        # The sinks, `s_aux`, are one number a head.
        extras = (*others, *(x for name, x in options.items() if name != "s_aux"))
        if any(x.shape[::2] != (1, self._tree.size) for x in (query, key, value)) or any(
            isinstance(x, Tensor) for x in extras
        ):
            raise NotSharedError("its attention takes more than a query, key and value a token")
        self.was_used = True
        if self._keep:
            self._keep(key[0], value[0])

        def attend(*given: Any) -> Tensor:
            return usual(module, *given, *others, **options)[0]

        (calls,) = attention_mask.masks
        states = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
        return calls.run(attend, *states).unsqueeze(0), None


class _Masks:
    """Makes each block's mask by the model's own rule, with any window, as in a cached pass."""

    def __init__(self, usual: Callable[..., Any], options: dict[str, Any]) -> None:
        self._usual, self._options = usual, options | {"batch_size": 1}
        self._small: dict[tuple[int, ...], Any] = {}

    def _of_a_row(self, start: int, end: int, **options: Any) -> Any:
        options |= {"q_offset": start, "q_length": end - start, "kv_length": end}
        return causal_only(self._usual, **self._options | options)

    def is_needed(self, length: int) -> bool:
        """Whether a whole row of that length has a mask. Its last query tells."""
        return self._of_a_row(length - 1, length) is not None

    def of(self, block: Block) -> Any:
        queries, keys = block.query_shape[1], block.key_shape[1]
        if (name := (block.start, block.end, queries)) in self._small:
            return self._small[name]
        if block.is_folded:
            mask = self._of_a_row(block.start, block.end, allow_is_causal_skip=False)
            mask = block.folded_mask(mask)
        else:
            mask = self._of_a_row(block.start, block.end)
        if not isinstance(mask, Tensor) or queries * keys <= MOST_QUERIES**2:
            self._small[name] = mask
        return mask


class _Calls:
    """The calls of attention for the layers that have one kind of mask.

    Only the first group keeps its copies for backward. It has whole rows, which are mostly their
    own. The others would keep a prefix for each row, so backward copies and computes them again.
    """

    def __init__(
        self, tree: Tree, groups: list[list[Block]], masks: _Masks, device: torch.device
    ) -> None:
        queries = [torch.cat([block.queries(tree) for block in x]) for x in groups]
        keys = [torch.cat([block.keys(tree) for block in x]) for x in groups]
        # The later groups keep one copy of each key that they need, and index into those.
        distinct, places = torch.cat([keys[0][:0], *keys[1:]]).unique(return_inverse=True)
        keys[1:] = places.split([len(x) for x in keys[1:]]) if len(keys) > 1 else []
        self._queries, self._keys = ([upload(x, device) for x in y] for y in (queries, keys))
        self._own = upload(own_queries(tree, [block for x in groups for block in x]), device)
        self._groups, self._masks, self._distinct = groups, masks, upload(distinct, device)

    def run(self, attend: Callable[..., Tensor], query: Tensor, *pairs: Tensor) -> Tensor:
        """Takes the queries, keys and values as `[nodes, heads, width]`, and returns the same."""
        results = self._run_group(attend, 0, take(query, self._queries[0]), *pairs)
        distinct = [take(x, self._distinct) for x in pairs] if len(self._groups) > 1 else []
        for at in range(1, len(self._groups)):
            run = functools.partial(self._run_group, attend, at)
            states = take(query, self._queries[at]), *distinct
            if torch.is_grad_enabled():
                results += checkpoint(run, *states, use_reentrant=False)
            else:
                results += run(*states)
        joined = torch.cat(results)
        return joined.index_select(0, self._own.to(joined.device))

    @without_cudnn_attention()  # Backward runs it outside the caller's conditions.
    def _run_group(
        self, attend: Callable[..., Tensor], at: int, queries: Tensor, *pairs: Tensor
    ) -> list[Tensor]:
        blocks = self._groups[at]

        def by_block(states: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
            parts = states.split([rows * length for rows, length in shapes])
            return [x.unflatten(0, s).transpose(1, 2) for x, s in zip(parts, shapes, strict=True)]

        copies = [by_block(queries, [block.query_shape for block in blocks])]
        copies += (by_block(take(x, self._keys[at]), [b.key_shape for b in blocks]) for x in pairs)
        results = []
        for block, *states in zip(blocks, *copies, strict=True):
            mask = self._masks.of(block)
            mask = mask.to(queries.device) if isinstance(mask, Tensor) else mask
            results.append(attend(*states, mask).flatten(0, 1))
        return results


class TreeMask:
    """Stands for the mask of a tree. It is no tensor, so a model that would read it raises."""

    def __init__(self, attention: Any, masks: list[Any]) -> None:
        """`attention` has an `attend`, which gets the calls that are given this mask."""
        self.attention, self.masks = attention, masks


def causal_only(usual: Callable[..., Any], **options: Any) -> Any:
    """The `MaskMaker` for rows that are padded on the right, where no token sees the padding.

    transformers would wait for the device to look for padding.
    """
    if _needs_a_mask(options["config"], torch.device(options["device"]), options["dtype"]):
        options["allow_is_causal_skip"] = False
    return usual(**options | {"attention_mask": None})


def _needs_a_mask(config: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether SDPA with no mask would take its math kernel, which keeps every pair's score.

    With no mask, transformers leaves grouped queries to SDPA. On CUDA only the flash kernel takes
    those, and it needs 16 bits and an Ampere card.
    """
    heads = getattr(config, "num_attention_heads", None)
    if device.type != "cuda" or getattr(config, "num_key_value_heads", None) in (None, heads):
        return False
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
    has_flash = torch.backends.cuda.flash_sdp_enabled() and dtype.itemsize == 2
    return not has_flash or torch.cuda.get_device_capability(device) < (8, 0)


def _routed(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    mask = args[4] if len(args) > 4 else kwargs.get("attention_mask")
    if isinstance(mask, TreeMask):
        return mask.attention.attend(usual, *args, **kwargs)
    return usual(*args, **kwargs)


@functools.cache
def _extend_lookups() -> None:
    """Extends the two tables of transformers. Calls that are not ours are not affected."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    class Masks(AttentionMaskInterface):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            usual = super().__getitem__(name)
            maker = None if torch.compiler.is_compiling() else _maker.get()
            return functools.partial(maker, usual) if maker else usual

    class Functions(AttentionInterface):  # type: ignore[misc]
        def get_interface(self, *args: Any, **kwargs: Any) -> Any:
            usual = super().get_interface(*args, **kwargs)
            return usual if torch.compiler.is_compiling() else functools.partial(_routed, usual)

    # Registering a name would not do: the model's config would have to name it until backward.
    ALL_MASK_ATTENTION_FUNCTIONS.__class__, ALL_ATTENTION_FUNCTIONS.__class__ = Masks, Functions


@contextlib.contextmanager
def masking(maker: MaskMaker | None) -> Iterator[None]:
    """Inside the block, `maker` makes the masks of this thread's models."""
    _extend_lookups()
    token = _maker.set(maker)
    try:
        yield
    finally:
        _maker.reset(token)
