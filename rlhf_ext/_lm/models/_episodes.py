"""A batch of episodes as tensors, and its micro-batches."""

import collections
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def padded(rows: Sequence[Sequence[int]], device: torch.device, side: str) -> tuple[Tensor, Tensor]:
    """Pads rows of token ids on `side`, and returns the tokens and their mask.

    The mask goes by position, never by id: padding may well be EOS.
    """
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    tokens = pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side).to(device)
    return tokens.clamp(min=0), tokens >= 0


def by_length(
    lengths: Sequence[int], size: int | None, prompts: Sequence[Hashable] | None = None
) -> list[list[int]]:
    """Splits indices into batches of at most `size` and of similar lengths, shortest first.

    Rows with the same prompt stay together as far as `size` allows, so that it is computed once.
    """
    if size is None or size >= len(lengths):
        return [list(range(len(lengths)))]
    groups = collections.defaultdict(list)
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        groups[prompts[index] if prompts else index].append(index)
    parts = [rows[at : at + size] for rows in groups.values() for at in range(0, len(rows), size)]
    batches: list[list[int]] = [[]]
    for part in sorted(parts, key=lambda rows: lengths[rows[-1]]):
        if len(batches[-1]) + len(part) > size:
            batches.append([])
        batches[-1] += part
    return batches


@dataclass(frozen=True)
class Episodes:
    """Prompts padded on the left, and their responses padded on the right."""

    prompt_tokens: Tensor
    prompt_mask: Tensor
    tokens: Tensor
    attended: Tensor
    mask: Tensor  # The tokens whose log-probs are wanted.

    def split(self, size: int | None) -> Iterator[tuple[tuple[Tensor, slice], "Episodes"]]:
        """Yields (index, micro-batch) pairs. The index selects it in per-token tensors.

        Columns that hold only padding are trimmed.
        """
        before, after = self.prompt_mask.sum(-1).tolist(), self.attended.sum(-1).tolist()
        lengths = [a + b for a, b in zip(before, after, strict=True)]
        for group in by_length(lengths, size, list(map(tuple, self.prompt_tokens.tolist()))):
            rows = torch.tensor(group, device=self.mask.device)
            prompt = rows, slice(-max(before[i] for i in group), None)
            at = rows, slice(max(after[i] for i in group))
            parts = self.prompt_tokens[prompt], self.prompt_mask[prompt]
            yield at, Episodes(*parts, self.tokens[at], self.attended[at], self.mask[at])
