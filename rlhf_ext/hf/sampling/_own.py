"""Sampling on the model's own cache, or on none, for a model that ours cannot serve."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlhf_ext.hf._batch import upload
from rlhf_ext.hf._config import rope_switch
from rlhf_ext.hf._layout import Layout
from rlhf_ext.hf.sampling._prompts import Prompts
from rlhf_ext.hf.sampling._responses import Responses
from rlhf_ext.hf.sampling._runner import Prediction, Runner


@dataclass(frozen=True)
class Shortcuts:
    """What a model allows. With none of them, rows of one length are read whole for each token."""

    takes_positions: bool = False
    takes_padding: bool = False
    has_cache: bool = False
    mask_covers_cache: bool = True  # Mamba's mask is for the new tokens alone.
    reorders_cache: bool = False


class OwnCache:
    """A batch of rows that is padded on the left, and that grows by a token at a time."""

    def __init__(self, run: Runner, shortcuts: Shortcuts, ids: Tensor, seen: Tensor) -> None:
        self._run, self._shortcuts, self._ids, self._seen = run, shortcuts, ids, seen
        self._cache: dict[str, Any] | None = {} if shortcuts.has_cache else None
        self._switch = rope_switch(run.model.config)

    @property
    def holds_a_cache(self) -> bool:
        return bool(self._cache)

    def predict(self) -> Prediction:
        """Reads what the cache does not hold yet, and predicts each row's next token."""
        if self._cache and self._ids.shape[1] - 1 == self._switch:
            self._cache = {}  # LongRoPE now encodes the earlier positions in another way too.
        new = slice(-1 if self._cache else 0, None)
        ids, positions = self._ids[:, new], None
        if self._shortcuts.takes_positions:  # Padding must not shift them.
            positions = (self._seen.cumsum(1) - 1).clamp(min=0)[:, new]
        seen = self._seen if self._shortcuts.mask_covers_cache else self._seen[:, new]
        layout = Layout.cached(self._run.model, ids, seen, positions, self._cache)
        ends = torch.arange(1, len(ids) + 1, device=ids.device) * ids.shape[1]
        return self._run(layout, ends - 1)

    def append(self, tokens: Tensor, seen: Tensor) -> None:
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        self._seen = torch.cat([self._seen, seen[:, None].to(self._seen)], 1)

    def keep(self, rows: Tensor) -> None:
        """Makes the batch of these rows. One may be named several times."""
        self._ids, self._seen = self._ids[rows], self._seen[rows]
        for held in (self._cache or {}).values():
            held.reorder_cache(rows)


def sample_own(
    run: Runner, shortcuts: Shortcuts, prompts: Prompts, responses: Responses, places: int
) -> None:
    """Draws all responses, in batches of at most `places` rows."""
    device, reorders = responses.device, shortcuts.reorders_cache or not shortcuts.has_cache
    for rows in _batches(prompts, places, shortcuts.takes_padding):
        read, of_row = prompts.of_row[rows], torch.arange(len(rows))
        if reorders:  # Each prompt is read once, and its cache is copied for its rows.
            read, of_row = read.unique(return_inverse=True)
        padded = left_padded(prompts.ids[read], prompts.lengths[read])
        cache = OwnCache(run, shortcuts, *(upload(x, device) for x in padded))
        prediction = cache.predict().of_rows(of_row := upload(of_row, device))
        if reorders:
            cache.keep(of_row)

        going = rows
        while True:
            responses.draw(index := upload(torch.tensor(rows), device), prediction)
            if not (going := responses.still_going(going, 1)):
                break
            goes = upload(torch.isin(torch.tensor(rows), torch.tensor(going)), device)
            cache.append(responses.tokens[index, responses.lengths(index) - 1], goes)
            if reorders and len(going) < len(rows):
                cache.keep(goes.nonzero()[:, 0])
                rows = going
            prediction = cache.predict()


def _batches(prompts: Prompts, places: int, takes_padding: bool) -> Iterator[list[int]]:
    """Rows of similar lengths, or of one length. A prompt's rows stay together where they fit."""
    lengths = prompts.lengths.tolist()
    by_length = sorted(range(len(lengths)), key=lengths.__getitem__)
    for _, alike in itertools.groupby(by_length, lambda p: takes_padding or lengths[p]):
        batch: list[int] = []
        for rows in (prompts.rows[prompt] for prompt in alike):
            for start in range(0, len(rows), places):
                if len(batch) + len(part := rows[start : start + places]) > places:
                    yield batch
                    batch = []
                batch = batch + part
        yield batch


def left_padded(ids: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Moves rows of these lengths to the right. Returns them and their attention mask."""
    width = int(lengths.max())
    columns = torch.arange(width) - (width - lengths[:, None])
    return ids.gather(1, columns.clamp(min=0)).where(columns >= 0, 0), (columns >= 0).long()
