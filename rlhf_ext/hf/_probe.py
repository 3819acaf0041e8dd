"""Finds a model's path by running it on a few tokens. What is not confirmed is not used."""

import contextlib
import dataclasses
import math
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from rlhf_ext._errors import UserTypeError, UserValueError
from rlhf_ext.hf import _config
from rlhf_ext.hf._attention import NotSharedError
from rlhf_ext.hf._batch import Batch, upload
from rlhf_ext.hf._head import Head
from rlhf_ext.hf._layout import Layout
from rlhf_ext.hf._model import Model, hooked, is_sharded
from rlhf_ext.hf._passes import read
from rlhf_ext.hf._path import Logits, Path, Rows
from rlhf_ext.hf._tree import tree_of

# Three sorted rows over two ids. No other row sees the last three tokens of the second.
_ROWS = ([0, 1, 1, 0, 0, 1], [0, 1, 1, 0, 1, 0, 1], [0, 1, 1, 1, 0])
_SHARED, _BRANCH = 3, slice(4, 7)
# Products that a soft cap leaves as they are, and that it turns into the cap.
_TINY, _HUGE = 2.0**-30, 2.0**60
# What a model raises at a layout or a hook that it cannot take.
_REFUSALS = (RuntimeError, ValueError, LookupError, AttributeError, TypeError, AssertionError)

_paths: "weakref.WeakKeyDictionary[nn.Module, dict[object, Path]]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def path_of(model: Model) -> Path:
    """The path of a model, or of its backbone. It is probed once, and again if it has changed."""
    with _lock:
        known, key = _paths.setdefault(model.core, {}), model.signature()
        if key not in known:
            known[key] = _probe(model.local())
        return known[key]


def path_of_lm(module: Any, name: str = "model") -> Path:
    """The path of a causal language model. Any other is refused."""
    model = module if isinstance(module, Model) else Model(module, name)
    kind = type(model.core).__name__
    if not (model.core.can_generate() or model.core.get_output_embeddings()):
        raise UserTypeError(f"{name} must be a causal LM with its output layer, got {kind}")
    if (path := path_of(model)).rows is Rows.NOT_CAUSAL:
        raise UserValueError(f"{name} must be causal, but {kind} {path.reason}")
    return path


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether each vector is the expected one, but for the rounding of `dtype` or of its own."""
    # A GPU may be set to multiply float32 with the precision of 16 bits.
    rounding = max(1e-4 if expected.is_cpu else 1e-2, 16 * torch.finfo(dtype or expected.dtype).eps)
    if found.shape != expected.shape:
        return False
    # A logit that the model rules out is -inf, or so low that its square overflows.
    found, expected = (x.float().masked_fill(expected < -1e18, 0) for x in (found, expected))
    if not expected.isfinite().all():  # The caller is told by the NaN in its results.
        return True
    return bool(((found - expected).norm(dim=-1) <= rounding * expected.norm(dim=-1)).all())


def _probe(model: Model) -> Path:
    if getattr(model.core.config, "is_encoder_decoder", False):
        return Path(Rows.NOT_CAUSAL, "is an encoder-decoder")
    with _undisturbed(model):
        with _evaluating(model):
            trial = _Trial(model)
            if not trial.is_causal():
                return Path(Rows.NOT_CAUSAL, "sees the tokens that follow")
            path = trial.with_head(Path(*trial.fastest_rows()))
        # Ends with a whole pass, which also resets FSDP after one that raised.
        first = trial.alone(0)
        drops = any(isinstance(m, nn.Dropout) and m.training and m.p > 0 for m in model.parts)
        if path.rows is Rows.SHARED and (drops or not torch.equal(first, trial.alone(0))):
            path = dataclasses.replace(path, rows=Rows.PACKED, reason="it has dropout or noise on")
    longest, most_nodes = _config.longest_row(model), _config.most_nodes(model)
    return dataclasses.replace(path, longest=longest, most_nodes=most_nodes)


@contextlib.contextmanager
def _undisturbed(model: Model) -> Iterator[None]:
    """Keeps the block from changing the random generators, autocast's cache and FSDP's shards."""
    kind = model.device.type
    sharded = [
        m for m in model.parts if hasattr(m, "reshard") and all(map(is_sharded, m.parameters()))
    ]
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False),
        torch.random.fork_rng([] if kind == "cpu" else [model.device], device_type=kind),
    ):
        yield
    for module in sharded:
        module.reshard()


@contextlib.contextmanager
def _evaluating(model: Model) -> Iterator[None]:
    training = [m for m in model.parts if m.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


class _Trial:
    """Compares ways to run `_ROWS` with the model's own results for each row alone."""

    def __init__(self, model: Model) -> None:
        self._model, self._first = model, min(1000, (model.vocabulary - 1) // 2)
        rows = [self._first + torch.tensor(row) for row in _ROWS]
        self._ids, self._lengths = pad_sequence(rows, True, -1), torch.tensor(list(map(len, rows)))
        self._dtypes: set[torch.dtype] = set()
        with contextlib.ExitStack() as stack:
            for part in model.parts:
                stack.enter_context(hooked(part.register_forward_hook, self._note_dtype))
            self._expected = [self.alone(row) for row in range(len(rows))]
        self._dtype = max(self._dtypes, key=lambda d: torch.finfo(d).eps, default=torch.float32)

    def _note_dtype(self, _: object, output: object) -> None:
        if isinstance(output, Tensor) and output.is_floating_point():
            self._dtypes.add(output.dtype)

    def alone(self, row: int, length: int | None = None) -> Tensor:
        """The model's outputs for one row or its start, with its own masks."""
        layout = Layout.padded(self._model, self._ids[row, None, : length or self._lengths[row]])
        return self._outputs(dataclasses.replace(layout, maker=None))

    def _outputs(self, layout: Layout) -> Tensor:
        return layout.flattened(layout.run(self._model))

    def _agrees(self, layout: Layout) -> bool:
        index = layout.index[self._ids >= 0]
        return agree(self._outputs(layout)[index], torch.cat(self._expected), self._dtype)

    def is_causal(self) -> bool:
        first, _, last = (outputs[:_SHARED] for outputs in self._expected)
        if {getattr(m, "is_causal", None) for m in self._model.parts} == {None, False}:
            # It says it is not, which 16 bits' rounding could hide. Equal shapes round alike.
            return torch.equal(self.alone(0, len(_ROWS[2]))[:_SHARED], last)
        return agree(first, last, self._dtype)

    def fastest_rows(self) -> tuple[Rows, str]:
        if reason := _config.why_alone(self._model):
            return Rows.ALONE, reason
        if not self._agrees(Layout.padded(self._model, self._ids)):
            return Rows.ALONE, "its results depend on the rest of the batch"
        try:
            if not self._keeps_branches_apart():
                return Rows.PADDED, "it mixes positions outside attention"
            if not self._agrees(self._flat(self._ids)):
                return Rows.PADDED, "its results differ when the rows are joined"
        except torch.OutOfMemoryError:
            raise
        except NotSharedError as error:
            return Rows.PADDED, str(error)
        except _REFUSALS:
            return Rows.PADDED, "it reads its mask itself, or takes no position ids"
        return Rows.SHARED, ""

    def _flat(self, ids: Tensor) -> Layout:
        return Layout.flat(self._model, ids, tree_of(ids, self._lengths, True), None)

    def _keeps_branches_apart(self) -> bool:
        """Whether one branch's embeddings and ids leave the others' results the same to the bit.

        The embeddings are made NaN. That shows a leak however small, also in 16 bits, and it sends
        the branch to the same experts whatever its ids, so that the others round alike.
        """
        other, results = self._ids.clone(), []
        other[1, 5:] = 2 * self._first + 1 - other[1, 5:]
        for layout in map(self._flat, (self._ids, other)):
            branch = layout.index[1, _BRANCH]

            def spoil(_: object, output: Tensor, branch: Tensor = branch) -> Tensor:
                return output.index_fill(1, upload(branch, output.device), math.nan)

            with hooked(self._model.core.get_input_embeddings().register_forward_hook, spoil):
                results.append(self._outputs(layout)[layout.index[::2]])
        return torch.equal(*results)

    def with_head(self, path: Path) -> Path:
        """Adds the fastest way to run the output layer that gives the model's own logits."""
        layer, inputs = self._model.core.get_output_embeddings(), list[Any]()
        if layer is None:
            return path
        with hooked(layer.register_forward_pre_hook, inputs.append):
            self.alone(0)
        if [len(args) for args in inputs] != [1]:
            return path
        path = dataclasses.replace(path, width=inputs[0][0].shape[-1])
        for logits in (Logits.FUSED, Logits.SCORED):
            with contextlib.suppress(*_REFUSALS):
                options = self._scale_and_cap(layer) if logits is Logits.FUSED else {}
                found = dataclasses.replace(path, logits=logits, **options or {})
                if options is not None and self._reproduces(found):
                    return found
        return path

    def _scale_and_cap(self, layer: Any) -> dict[str, Any] | None:
        """Fits what follows a linear layer, by the logits that come of products that we choose."""
        if type(layer).forward is not nn.Linear.forward or "forward" in vars(layer):
            return None
        chosen: list[Tensor] = []

        def choose(_: object, output: Tensor) -> Tensor | None:
            # A quantised or tensor-parallel weight is no matrix, and ZeRO-3 takes its weight away.
            if type(layer.weight) not in (nn.Parameter, Tensor) or hasattr(layer.weight, "ds_id"):
                return None
            chosen.append(torch.linspace(-60, 60, output.numel(), device=output.device))
            chosen[0][:2] = chosen[0].new_tensor([_TINY, _HUGE])
            torch.set_grad_enabled(True)  # To see whether what follows has weights to train.
            return chosen[0].view_as(output).clone()

        with torch.no_grad(), hooked(layer.register_forward_hook, choose, prepend=True):
            layout = Layout.padded(self._model, self._ids[:1, :_SHARED])
            logits = layout.run(self._model).flatten().float()
        if not chosen or logits.requires_grad or logits.shape != chosen[0].shape:
            return None
        scale, largest = logits[0].item() / _TINY, logits[1].item()
        if not (scale > 0 and largest > 0):
            return None
        softcap = largest if largest < scale * _HUGE / 2 else None
        fits = torch.allclose(logits, _capped(scale * chosen[0], softcap), rtol=1e-5, atol=0)
        return {"scale": scale, "softcap": softcap} if fits else None

    def _reproduces(self, path: Path) -> bool:
        def logits(head: Head, *_: Tensor) -> list[Tensor]:
            return [_capped(head.scale * head.products().float(), head.softcap)]

        ids = self._ids[:1, : self._lengths[0]]
        batch = Batch(ids, None, None)
        return agree(read(self._model, path, batch, logits)[0], self._expected[0][:-1], self._dtype)


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else softcap * (logits / softcap).tanh()
