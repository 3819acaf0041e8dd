"""Seeded random inputs in every form that the ops accept."""

import itertools
import math
import random

import torch

NAN = math.nan
REALS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
FLAGS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *REALS]
REDUCTIONS = ["none", "sum", "token_mean", "seq_mean_token_mean", "seq_mean_token_sum"]
LAYOUTS = ["contiguous", "misaligned", "sliced", "stepped", "transposed"]

# (rows, T) and why. tests/paths.py has sizes that follow CUDA's thresholds wherever they move.
SHAPES = [
    (1, 1),
    (130, 4),  # CUDA: one lane a row, and a second block.
    (5, 8),  # Two lanes.
    (7, 7),  # Four, as rows straddle packs. CPU: all in the scalar tail on AVX-512.
    (3, 31),  # CPU: the last length that whiten measures without vectors.
    (3, 32),
    (3, 63),  # CPU: a mask is surveyed 64 flags at a time.
    (3, 64),
    (5, 128),  # CUDA: the longest row within a warp.
    (3, 129),  # The shortest with a barrier.
    (5, 256),  # CPU: the longest rows that gae reads several at a time.
    (2, 257),
    (2, 512),  # CPU: exactly one tile.
    (2, 513),
    (2, 1024),  # CUDA: exactly one tile.
    (2, 1025),
    (1, 4096),  # CUDA: the longest row that is not split, and the most that one block sums.
    (1, 4097),
    (6, 4099),  # CUDA: rows that are split in two, and too many to be split.
    (9, 4099),
    (4200, 3),  # CUDA: blocks stride over rows. CPU: several tasks of many rows.
    (1, 16383),  # CPU: the longest row that is one task.
    (2, 16384),
]

# Row lengths for cu_seqlens.
PACKINGS = [
    [3],
    [0, 5, 0, 0, 1, 2, 0],  # Empty rows first, last and together.
    [1, 700, 2, 3, 64, 0, 9],  # Rows of one warp need different numbers of tiles.
    [300, 1500, 5],  # A block a row.
    [3, 33000, 0, 17000],  # Split rows on both back ends, with parts left empty.
    [2, 1] * 600,  # CUDA: more than one block checks the offsets.
]

CASES = [*SHAPES, *PACKINGS]


def case_id(case):
    return f"packed{len(case)}x{sum(case)}" if isinstance(case, list) else "x".join(map(str, case))


def relaid(x, layout):
    """The same values in another layout, with NaN or garbage in the memory between them."""
    if layout == "contiguous" or x.dim() == 0:
        return x.contiguous()
    if layout == "transposed":
        return x.transpose(0, -1).contiguous().transpose(0, -1)
    junk = NAN if x.is_floating_point() else 1
    if layout == "misaligned":
        view = x.new_full((x.numel() + 1,), junk)[1:].view(x.shape)
    elif layout == "sliced":
        view = x.new_full((*x.shape[:-1], x.shape[-1] + 1), junk)[..., :-1]
    else:
        view = x.new_full((*x.shape[:-1], 2 * x.shape[-1]), junk)[..., ::2]
    return view.copy_(x)


class Batch:
    """Draws tensors for one case. Seed 0 is the usual one: float32, contiguous, a bool mask."""

    def __init__(self, case, seed):
        self.key = f"{case} {seed}"
        self.random = random.Random(self.key)
        torch.manual_seed(self.random.getrandbits(32))
        self.usual = seed == 0
        # Without this, nearly every mixed call would be in float64.
        self.reals = REALS if seed % 3 == 2 else REALS[:3]
        self.dtype = torch.float32
        if isinstance(case, list):
            lengths, self.shape, self.row_shape = case, (sum(case),), (len(case),)
        else:
            lengths, self.shape, self.row_shape = [case[-1]] * math.prod(case[:-1]), case, case[:-1]
        offsets = [0, *itertools.accumulate(lengths)]
        self.cu_seqlens = None
        if isinstance(case, list):
            dtype = self.choose(torch.int32, torch.int64)
            self.cu_seqlens = self._lay(torch.tensor(offsets, dtype=dtype))

        style = self.choose("holes", "padded", "sparse", None)
        keep = [flag for length in lengths for flag in self._row_mask(style, length)]
        self.keep = torch.tensor(keep, dtype=torch.bool).view(self.shape)
        self.mask = self.flags(self.keep) if style else None
        # The flat positions of each row's unmasked tokens.
        self.rows = [[i for i in range(a, b) if keep[i]] for a, b in itertools.pairwise(offsets)]

    def choose(self, *options):
        return options[0] if self.usual else self.random.choice(options)

    def _row_mask(self, style, length):
        if style is None:
            return [True] * length
        if style == "sparse":
            return [self.random.random() < 0.02 for _ in range(length)]
        begin, end = sorted(self.random.randint(0, length) for _ in range(2))
        if style == "padded":
            return [begin <= t < end for t in range(length)]
        return [not begin <= t < end or self.random.random() < 0.5 for t in range(length)]

    def _lay(self, x):
        return relaid(x, self.choose(*LAYOUTS))

    def flags(self, truth):
        dtype = self.choose(*FLAGS)
        # Any bits but a float's sign make a flag true.
        true = 1 if dtype == torch.bool else 2.0 if dtype.is_floating_point else 64
        true *= 2 ** (8 * dtype.itemsize - 8) if not dtype.is_floating_point else 1
        false = -0.0 if dtype.is_floating_point else 0
        return self._lay(torch.full(truth.shape, false, dtype=dtype).masked_fill(truth, true))

    def real(self, x):
        x = x.to(self.choose(*self.reals))
        if x.dtype == torch.float64 and x.dim() > 0:
            self.dtype = torch.float64
        return self._lay(x)

    def tokens(self, scale=1.0, mean=0.0):
        """Random numbers, with NaN and infinities wherever the mask is off."""
        x = torch.randn(self.shape, dtype=torch.float64) * scale + mean
        junk = torch.tensor([NAN, math.inf, -math.inf])[torch.randint(3, self.shape)]
        return self.real(torch.where(self.keep, x, junk))

    def split(self, x):
        """The unmasked values, as a list per row."""
        flat = x.detach().flatten().tolist()
        return [[flat[i] for i in row] for row in self.rows]

    def join(self, rows):
        """The inverse of `split`, with 0 where masked."""
        flat = torch.zeros(self.keep.numel(), dtype=torch.float64)
        flat[self.keep.flatten()] = torch.tensor([x for row in rows for x in row], dtype=flat.dtype)
        return flat.view(self.shape)

    def per_row(self, numbers):
        """One number per row, on each of its unmasked tokens."""
        return self.join([[x] * len(row) for x, row in zip(numbers, self.rows, strict=True)])


def draw_options(batch, vocabulary, allowed=None):
    """Tokens, and keywords for the ops over the vocabulary. Ids repeat, and some are padding.

    With `allowed`, a bool for each logit, the tokens are among those.
    """

    def ids(count, among=None):
        weights = torch.ones(*batch.shape, vocabulary) if among is None else among.float()
        drawn = weights.flatten(0, -2).multinomial(max(count, 1), replacement=True)[:, :count]
        drawn = drawn.reshape(*batch.shape, count)
        if count > 1:
            drawn[..., -1] = drawn[..., 0]
            drawn[torch.rand(drawn.shape) < 0.3] = -1
        drawn = drawn.masked_fill(~batch.keep.unsqueeze(-1), -100)
        return batch._lay(drawn.to(batch.choose(torch.int64, torch.int32)))

    count = batch.choose(None, None, 1, 3, 40)
    tokens = ids(count, allowed) if count else ids(1, allowed)[..., 0]
    options = {"temperature": batch.choose(0.7, 1.0), "scale": batch.choose(1.0, 0.25, 1.5)}
    options["softcap"] = batch.choose(None, 5.0)
    if (size := batch.choose(None, None, 0, 5, 70)) is not None:
        options["support"] = ids(size, allowed)
    return tokens, options


def draw_upstream(batch, tokens):
    """Gradients for the log-probs and the entropy: some 0, and NaN where they must not count."""
    grad_logprobs, grad_entropy = (
        torch.randn(shape, dtype=torch.float64) * (torch.rand(shape) < 0.7)
        for shape in (tokens.shape, batch.shape)
    )
    return grad_logprobs.masked_fill(tokens < 0, NAN), grad_entropy.masked_fill(~batch.keep, NAN)


def assert_within(actual, expected, bound):
    """Elementwise, and so that a NaN fails."""
    actual = actual.detach().double()
    expected = torch.as_tensor(expected, dtype=torch.float64)
    assert actual.shape == expected.shape
    bound = torch.as_tensor(bound, dtype=torch.float64).expand_as(actual)
    wrong = ~((actual - expected).abs() <= bound)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} are off, first at {wrong.nonzero()[0].tolist()}: "
        f"{actual[wrong][0]} is not within {bound[wrong][0]} of {expected[wrong][0]}"
    )


def assert_is(actual, expected):
    """Equal to a literal of six decimals; NaN must be matched by NaN."""
    expected = torch.tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(
        actual.detach().double(), expected, rtol=0, atol=1e-6, equal_nan=True
    )


def tolerance(dtype):
    """The documented relative error, and a stricter one that shows float64 is float64."""
    return 1e-5 if dtype == torch.float32 else 1e-12
