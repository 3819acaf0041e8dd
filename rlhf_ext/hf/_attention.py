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

from rlhf_ext.hf._batch import upload
from rlhf_ext.hf._tree import Block, Tree, gather_indices

# Makes a mask, given the function that would usually make it and that function's arguments.
MaskMaker = Callable[..., Any]
# Is given each layer's keys and values, as `[heads, nodes, width]`.
Keep = Callable[[Tensor, Tensor], object]
_maker = contextvars.ContextVar[MaskMaker | None]("maker", default=None)


class NotSharedError(RuntimeError):
    """The model does something that cannot be done on a prefix tree."""


class _Take(torch.autograd.Function):
    """`index_select`, whose backward adds up in float32: a prefix may have hundreds of rows."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index.to(source.device), source.shape
        return source.index_select(0, ctx.index)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        wide = upstream.to(torch.promote_types(upstream.dtype, torch.float32))
        return wide.new_zeros(ctx.shape).index_add_(0, ctx.index, wide).to(upstream.dtype), None


take: Callable[[Tensor, Tensor], Tensor] = _Take.apply


class TreeAttention:
    """The `MaskMaker` of one forward pass over a tree."""

    def __init__(
        self, tree: Tree, blocks: list[Block], device: torch.device, keep: Keep | None
    ) -> None:
        self._size, self._blocks, self._keep, self.was_used = tree.size, blocks, keep, False
        indices = (upload(index, device) for index in gather_indices(tree, blocks))
        self._queries, self._keys, self._results = indices

    def __call__(self, usual: Callable[..., Any], **options: Any) -> "TreeMask":
        unusual = options.get("use_vmap") or "allow_is_bidirectional_skip" in options
        if unusual or options["kv_length"] != self._size:
            raise NotSharedError("its mask is not a causal rule over the tokens' positions")
        # The model's own rule applies, with any window or chunks, as in a cached pass.
        options |= {"batch_size": 1}
        extents = (
            {"q_offset": block.start, "q_length": block.end - block.start, "kv_length": block.end}
            for block in self._blocks
        )
        return TreeMask(self, [causal_only(usual, **options | extent) for extent in extents])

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
        # The sinks, `s_aux`, are one number a head.
        extras = (*others, *(x for name, x in options.items() if name != "s_aux"))
        if any(x.shape[::2] != (1, self._size) for x in (query, key, value)) or any(
            isinstance(x, Tensor) for x in extras
        ):
            raise NotSharedError("its attention takes more than a query, key and value a token")
        self.was_used = True
        if self._keep:
            self._keep(key[0], value[0])

        def by_block(states: Tensor, index: Tensor, lengths: list[int]) -> Iterator[Tensor]:
            shapes = [(len(b.rows), n) for b, n in zip(self._blocks, lengths, strict=True)]
            parts = take(states.squeeze(0).transpose(0, 1), index).split([r * n for r, n in shapes])
            return (x.unflatten(0, s).transpose(1, 2) for x, s in zip(parts, shapes, strict=True))

        queries = by_block(query, self._queries, [b.end - b.start for b in self._blocks])
        keys, values = (
            by_block(x, self._keys, [b.end for b in self._blocks]) for x in (key, value)
        )
        results = []
        for *states, mask in zip(queries, keys, values, attention_mask.masks, strict=True):
            mask = mask.to(query.device) if isinstance(mask, Tensor) else mask
            results.append(usual(module, *states, mask, *others, **options)[0].flatten(0, 1))
        joined = torch.cat(results)
        return joined.index_select(0, self._results.to(joined.device)).unsqueeze(0), None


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
