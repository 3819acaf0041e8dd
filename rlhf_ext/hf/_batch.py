"""A batch of token ids, copied to the host and stripped of its padding."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from rlhf_ext._errors import ArgumentTypeError, ArgumentValueError

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_NO_FLAG = 2  # Stands for any value of a mask but 0 and 1.


@contextlib.contextmanager
def host_by_default() -> Iterator[None]:
    """Makes the CPU the default device inside the block, as the batch is planned there."""
    is_usual = torch.get_default_device().type == "cpu"
    with contextlib.nullcontext() if is_usual else torch.device("cpu"):
        yield


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a host tensor to `device` without waiting for it."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _flags(name: str, mask: Tensor | None, ids: Tensor) -> Tensor:
    if mask is None:
        return torch.ones_like(ids)
    if not isinstance(mask, Tensor):
        raise ArgumentTypeError(f"{name} must be a tensor, got {type(mask).__name__}")
    if mask.shape != ids.shape:
        raise ArgumentValueError(
            f"{name} must have the shape of input_ids, {list(ids.shape)}, got {list(mask.shape)}"
        )
    return mask.ne(0).to(ids).masked_fill(((mask != 0) & (mask != 1)).to(ids.device), _NO_FLAG)


class Batch:
    """Each row's attended tokens, moved to the left, and which of them are to be scored.

    Attributes:
        ids: `[B, T]`, with -1 after each row's end.
        attended_ids: the same, also where nothing is scored and `ids` is made up.
        attended: `[B, T]`, the attention mask as it was given.
        lengths: `[B]`, the number of attended tokens.
        columns: `[B, T]`, where each of `ids` stood in `input_ids`.
        rows, positions: `[n]`, where each scored token is in `ids`, and then the position after
            each row's end, if those are wanted. There is at least one.
        tokens: `[n]`, the ids there. After an end, 0.

    Args:
        with_ends: the state after each row's last attended token is wanted too.
        skipped: an id that does not count as such a last token.
    """

    def __init__(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        loss_mask: Tensor | None,
        with_ends: bool = False,
        skipped: int | None = None,
    ) -> None:
        if not isinstance(input_ids, Tensor) or input_ids.dtype not in _INTEGERS:
            got = getattr(input_ids, "dtype", type(input_ids).__name__)
            raise ArgumentTypeError(f"input_ids must be a tensor of integers, got {got}")
        if input_ids.dim() != 2:
            raise ArgumentValueError(f"input_ids must be [B, T], got {list(input_ids.shape)}")
        self.shape = input_ids.shape
        masks = {"attention_mask": attention_mask, "loss_mask": loss_mask}
        flags = (_flags(name, mask, input_ids) for name, mask in masks.items())
        # This is the call's only wait for the device.
        ids, attended, scored = torch.stack([input_ids, *flags]).cpu().long()
        for (name, mask), copied in zip(masks.items(), (attended, scored), strict=True):
            if mask is not None and (wrong := copied == _NO_FLAG).any():
                value = mask.cpu()[wrong][0].item()
                raise ArgumentValueError(f"{name} must hold only 0 and 1, got {value}")
        self._attended, self._has_loss_mask = ids[attended == 1], loss_mask is not None
        self.attended = attended == 1

        self.lengths = attended.sum(1)
        self.columns = attended.argsort(dim=1, descending=True, stable=True)
        self.ids = self.attended_ids = ids.masked_fill(attended == 0, -1).gather(1, self.columns)
        self._with_padding = ids.gather(1, self.columns)
        scored = (scored * attended).gather(1, self.columns)
        scored[:, :1] = 0  # Nothing predicts a row's first token.
        self._scored, (rows, positions) = scored == 1, scored.nonzero(as_tuple=True)
        self._places = rows, self.columns[rows, positions]
        self._ended = ((self.lengths > 0) & with_ends).nonzero()[:, 0]
        ends = self.lengths[self._ended]
        if skipped is not None and len(ends):
            counts = (self.ids != skipped) & (self.ids >= 0)
            ends = 1 + (counts * torch.arange(counts.shape[1])).amax(1)[self._ended]
        self.rows, self.positions = torch.cat([rows, self._ended]), torch.cat([positions, ends])
        self.tokens = torch.cat([self.ids[rows, positions], torch.zeros_like(ends)])
        self.is_empty = not len(self.rows)
        if self.is_empty:
            # A made-up token gives the weights their zero gradient, which other ranks wait for.
            self.ids, self.lengths = ids.new_zeros(1, 2), ids.new_tensor([2])
            self.rows, self.positions = ids.new_tensor([0]), ids.new_tensor([1])
            self._with_padding, self.tokens = self.ids, ids.new_zeros(1)

    def check_below(self, size: int) -> None:
        """Raises unless a vocabulary of that size has all attended ids."""
        if len(wrong := self._attended[(self._attended < 0) | (self._attended >= size)]):
            raise ArgumentValueError(
                f"input_ids must be from 0 to {size - 1} where attended, got {int(wrong[0])}"
            )

    def check_text_only(self, media: Mapping[int, str]) -> None:
        """Raises if a prompt has one of the ids that stand for `media`. A response may."""
        if not media or (self.is_empty and self._has_loss_mask):
            return
        given = torch.isin(self.attended_ids, torch.tensor(list(media)))
        if self._has_loss_mask:
            scored = self._scored
            given &= ~scored & scored.any(1, keepdim=True)
            # After the first prompt, a lone one may be a sampled token that the mask leaves out.
            given[:, 1:] &= (scored.cumsum(1) == 0)[:, 1:] | given[:, :-1]
        if given.any():
            token = int(self.attended_ids[given][0])
            raise ArgumentValueError(
                f"input_ids hold the model's {media[token]} token, {token}, but only text is "
                "supported in a prompt. A response, which loss_mask marks, may hold that token"
            )

    def with_padding(self, vocabulary: int) -> Tensor:
        """`ids` with the caller's own padding after each row, or 0 where that is no id."""
        ids = self._with_padding
        return ids.where((ids >= 0) & (ids < vocabulary), 0)

    def spread(self, values: Tensor, start: int = 0) -> Tensor:
        """Puts a value for each scored token into zeros of `[B, T - start, ...]`."""
        (rows, columns), shape = self._places, (self.shape[0], self.shape[1] - start)
        places = upload(rows * shape[1] + columns - start, values.device)
        zeros = values.new_zeros(shape[0] * shape[1], *values.shape[1:])
        return zeros.index_copy(0, places, values[: len(places)]).unflatten(0, shape)

    def spread_ends(self, values: Tensor) -> Tensor:
        """Puts the values for the rows' ends into `[B, ...]`. A row with no token gets 0."""
        own = values[len(self._places[0]) :][: len(self._ended)]
        zeros = values.new_zeros(self.shape[0], *values.shape[1:])
        return zeros.index_copy(0, upload(self._ended, values.device), own)
