"""Sampling on our own cache. Each prompt is read and kept once, and each row adds only its tail.

The pool holds the prompts' nodes, then a tail for each of `places` rows, then the spare row's node.
When a row ends, a waiting row takes its place. Prompts are read as their rows are needed, and their
nodes are used again once those rows have ended. A row that waits for an answer keeps its place, so
its next turn goes on from its tail.
"""

import collections
import functools
import weakref
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from rlhf_ext import _backend
from rlhf_ext.hf._batch import upload
from rlhf_ext.hf._layout import Layout
from rlhf_ext.hf._tree import tree_of
from rlhf_ext.hf.sampling._graph import FEWEST_STEPS, Replayed, capture
from rlhf_ext.hf.sampling._pool import Pool, Reach, StepAttention, Tables
from rlhf_ext.hf.sampling._prompts import Prompts
from rlhf_ext.hf.sampling._responses import Responses
from rlhf_ext.hf.sampling._runner import Prediction, Runner

# On a device, ended rows are looked for only once in this many tokens, as each look waits for it.
TOKENS_BETWEEN_WAITS = 8
_PREFILL_TOKENS = 8192  # In one pass, beyond its first prompt. It bounds the activations.
_ANSWER_TOKENS = 1024  # In one pass. Each is a row of decoding attention, with its own scratch.
_SMALLEST_GRAPH = 64  # Rows. With fewer, a step takes as long: it reads the same weights.
# Models whose graph has failed. A failed capture may leak its memory, so it is not tried again.
_without_graphs: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def prefill_batches(prompts: Prompts, places: int, most_tokens: float) -> list[tuple[range, int]]:
    """Splits the prompts into runs that are read in one pass. Each comes with its tree's size."""
    tree = tree_of(prompts.ids, prompts.lengths, True)
    batches: list[tuple[range, int]] = []
    first = size = rows = 0
    ends = tree.ends.tolist()
    for at, (start, end) in enumerate(zip(tree.starts.tolist(), ends, strict=True)):
        most = min(most_tokens, ends[first] + _PREFILL_TOKENS)
        is_full = rows >= places or size + end - start > most
        if at > first and is_full:
            batches.append((range(first, at), size))
            first, size, rows = at, 0, 0
        size, rows = size + (end - start if size else end), rows + len(prompts.rows[at])
    return [*batches, (range(first, len(prompts.rows)), size)]


def prompt_nodes(prompts: Prompts, batches: Sequence[tuple[range, int]], places: int) -> int:
    """The most nodes that prompts take at once. A batch is read only while a place is free."""
    sizes = [size for _, size in batches]
    in_use = int(prompts.lengths.sort(descending=True).values[: places - 1].sum())
    return min(sum(sizes), in_use + max(sizes))


class SharedCache:
    """The pool, and the two kinds of pass over it: `prefill`, and `decode` for one new token."""

    def __init__(
        self, run: Runner, reaches: Sequence[Reach], prompts: Prompts, sizes: tuple[int, int, int]
    ) -> None:
        """`sizes` are the prompts' nodes, the number of tails and the longest tail."""
        self._run, self._reaches, self._prompts = run, reaches, prompts
        self._prompt_nodes, self.places, self._longest_tail = sizes
        self.pool = Pool(self._tail_of(self.places) + 1)
        self._host_nodes = torch.zeros_like(prompts.ids)
        self._nodes = torch.zeros(prompts.ids.shape, dtype=torch.int32, device=run.model.device)

    def _tail_of(self, place: int) -> int:
        return self._prompt_nodes + place * self._longest_tail

    def prefill(self, batch: range, in_use: Sequence[int]) -> Prediction:
        """Reads a batch of prompts into nodes that the prompts `in_use` do not have."""
        model, own = self._run.model, slice(batch.start, batch.stop)
        lengths = self._prompts.lengths[own]
        ids = self._prompts.ids[own, : lengths.max()]
        is_free = torch.ones(self._prompt_nodes, dtype=torch.bool)
        is_free[self._host_nodes[list(in_use)][self._prompts.ids[list(in_use)] >= 0]] = False
        tree = tree_of(ids, lengths, True)
        nodes = is_free.nonzero()[: tree.size, 0]
        self._host_nodes[own, : ids.shape[1]] = nodes[tree.nodes]
        self._nodes[own] = upload(self._host_nodes[own].int(), model.device)
        write = self.pool.writer(upload(nodes, model.device))
        layout = Layout.flat(model, ids, tree, None, keep=write)
        return self._run(layout, upload(tree.nodes[:, -1], model.device))

    def seats(self, prompts: Sequence[int], places: Sequence[int], size: int) -> Tensor:
        """`[size, 3]` on the host: each row's prompt, its length, and the row's tail.

        The rows past the given ones are the spare row, which has no prompt.
        """
        seats = torch.tensor([0, 0, self._tail_of(self.places)]).repeat(size, 1)
        seats[: len(prompts), 0] = index = torch.tensor(prompts)
        seats[: len(prompts), 1] = self._prompts.lengths[index]
        seats[: len(prompts), 2] = torch.tensor([self._tail_of(place) for place in places])
        return seats

    def decode(self, seats: Tensor, tokens: Tensor, lengths: Tensor) -> Prediction:
        """Reads `tokens`, each the last of a tail of that length. It never waits."""
        every = torch.arange(len(tokens), device=tokens.device)
        return self._run(self._step(seats, tokens, lengths), every)

    def extend(self, seats: Tensor, tokens: Tensor, lengths: Tensor) -> None:
        """`decode` for tokens that are given, of which a tail may get many, in their order.

        A layer keeps all of a pass's keys before it attends, so each token sees those before it.
        """
        parts = (x.split(_ANSWER_TOKENS) for x in (seats, tokens, lengths))
        for part in zip(*parts, strict=True):
            self._run(self._step(*part), tokens.new_zeros(1))

    def _step(self, seats: Tensor, tokens: Tensor, lengths: Tensor) -> Layout:
        extents = torch.cat([seats, lengths[:, None]], 1).int()
        tables = Tables(self._nodes, extents, self._longest_tail)
        attention = StepAttention(self.pool, tables, self._reaches)
        return Layout.step(self._run.model, tokens, attention.positions, attention)


class _Step:
    """One token for each row of a batch of fixed size. Only the tensor `batch` says which rows."""

    def __init__(self, cache: SharedCache, responses: Responses, size: int, as_graph: bool) -> None:
        self.batch = torch.empty(size, 4, dtype=torch.long, device=responses.device)
        step = functools.partial(decode_one_token, cache, responses, self.batch)
        self.run = Replayed(step, responses.state, capture) if as_graph else step


def decode_one_token(cache: SharedCache, responses: Responses, batch: Tensor) -> None:
    """Feeds each row its last token, and draws the next. `batch` has a row's number and seat."""
    rows, seats = batch[:, 0], batch[:, 1:]
    lengths = responses.lengths(rows)
    responses.draw(rows, cache.decode(seats, responses.tokens[rows, lengths - 1], lengths))


def sample_shared(
    run: Runner, reaches: Sequence[Reach], prompts: Prompts, responses: Responses, places: int
) -> None:
    """Draws all responses, with at most `places` rows in a step."""
    batches = collections.deque(prefill_batches(prompts, places, run.path.most_nodes))
    longest = int(responses.host_limits.max())
    sizes = prompt_nodes(prompts, batches, places), places, longest
    cache, prompt_of = SharedCache(run, reaches, prompts, sizes), prompts.of_row.tolist()
    as_graph = longest >= FEWEST_STEPS and not run.in_step and run.model.is_on_one_gpu
    as_graph = as_graph and run.model.core not in _without_graphs
    look_every = 1 if _backend.on_host(responses.tokens) else TOKENS_BETWEEN_WAITS
    running: dict[int, int] = {}  # Each row's place. Rows of one prompt stay neighbours.
    kept: dict[int, int] = {}  # The places of the rows that have paused.
    waiting, steps_left, step = collections.deque[int](), 0, None
    answers: dict[int, range] = {}  # Those that the cache has not read yet.
    while True:
        while batches and len(begun := [*running, *waiting, *responses.paused]) < places:
            batch, _ = batches.popleft()
            prediction = cache.prefill(batch, sorted({prompt_of[row] for row in begun}))
            waiting += _first_tokens(responses, prompts, batch, prediction, places)
        if waiting and len(running) + len(kept) < places:
            free = {*range(places)} - {*running.values(), *kept.values()}
            for place in sorted(free)[: len(waiting)]:
                running[waiting.popleft()] = place
            steps_left = longest - 1 + responses.extra_steps
        if not running and not responses.paused:
            return
        if not running:
            answers |= (resumed := responses.resume())
            running = {
                row: kept[row] for row in sorted(resumed, key=prompt_of.__getitem__) if row in kept
            }
            waiting += (row for row in resumed if row not in kept)  # Its reply was one token.
            kept = {row: place for row, place in kept.items() if row in responses.paused}
            steps_left = longest - 1 + responses.extra_steps
            continue
        if unread := {row: answers.pop(row) for row in running if row in answers}:
            _read_answers(cache, responses, unread, prompt_of, running)

        size = len(running)
        if as_graph:  # A graph for each power of two, as the rows get fewer.
            size = min(max(1 << (size - 1).bit_length(), _SMALLEST_GRAPH), places)
        if step is None or len(step.batch) != size:
            step = _Step(cache, responses, size, as_graph)
        rows = torch.tensor([*running, *[responses.spare] * (size - len(running))])
        seats = cache.seats([prompt_of[row] for row in running], [*running.values()], size)
        step.batch.copy_(upload(torch.cat([rows[:, None], seats], 1), responses.device))
        for _ in range(count := min(look_every, steps_left)):
            step.run()
        steps_left -= count
        if isinstance(step.run, Replayed) and step.run.has_failed:
            as_graph, step = False, None
            _without_graphs.add(run.model.core)
        going = responses.still_going([*running], count)
        kept |= {row: place for row, place in running.items() if row in responses.paused}
        running = {row: running[row] for row in going}


def _read_answers(
    cache: SharedCache,
    responses: Responses,
    answers: Mapping[int, range],
    prompt_of: Sequence[int],
    place_of: Mapping[int, int],
) -> None:
    """Reads each reply's last token and its answer, but for the token that the next step reads."""
    rows = [row for row, places in answers.items() for _ in places]
    if rows:
        lengths = [place for places in answers.values() for place in places]
        seats = cache.seats([prompt_of[r] for r in rows], [place_of[r] for r in rows], len(rows))
        index = upload(torch.tensor([rows, lengths]), responses.device)
        tokens = responses.tokens[index[0], index[1] - 1]
        cache.extend(upload(seats, responses.device), tokens, index[1])


def _first_tokens(
    responses: Responses, prompts: Prompts, batch: range, prediction: Prediction, at_once: int
) -> list[int]:
    """Draws a token for every row of these prompts, and returns the rows that go on."""
    rows = [row for prompt in batch for row in prompts.rows[prompt]]
    for some in torch.tensor(rows).split(at_once):
        index = upload(torch.stack([some, prompts.of_row[some] - batch.start]), responses.device)
        responses.draw(index[0], prediction.of_rows(index[1]))
    return responses.still_going(rows, 1)
