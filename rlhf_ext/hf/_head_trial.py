"""The probe's tests of a model's output layer: whether it can be fused, or given few positions."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_ext.hf._batch import Batch
from rlhf_ext.hf._head import Head
from rlhf_ext.hf._layout import Layout
from rlhf_ext.hf._model import hooked
from rlhf_ext.hf._passes import read
from rlhf_ext.hf._path import Logits, Path, Rows
from rlhf_ext.hf._rounding import agree
from rlhf_ext.hf._trial import REFUSALS, SHARED, Trial

# Products that a soft cap leaves as they are, and that it turns into the cap.
_TINY, _HUGE = 2.0**-30, 2.0**60


def with_width(trial: Trial, path: Path) -> Path:
    """Adds the width of the output layer's input, if the model has one and calls it once."""
    layer, inputs = trial.model.core.get_output_embeddings(), list[Any]()
    if layer is None:
        return path
    with hooked(layer.register_forward_pre_hook, inputs.append):
        trial.alone(0)
    if [len(args) for args in inputs] != [1]:
        return path
    return dataclasses.replace(path, width=inputs[0][0].shape[-1])


def with_head(trial: Trial, path: Path) -> Path:
    """Adds the fastest way to run the output layer that gives the model's own logits."""
    for logits in (Logits.FUSED, Logits.SCORED) if path.width else ():
        with contextlib.suppress(*REFUSALS):
            options = _scale_and_cap(trial) if logits is Logits.FUSED else {}
            found = dataclasses.replace(path, logits=logits, **options or {})
            if options is not None and _reproduces(trial, found):
                return found
    return path


def _scale_and_cap(trial: Trial) -> dict[str, Any] | None:
    """Fits what follows a linear layer, by the logits that come of products that we choose."""
    layer = trial.model.core.get_output_embeddings()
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
        logits = trial.outputs(Layout.padded(trial.model, trial.ids[:1, :SHARED])).flatten().float()
    if not chosen or logits.requires_grad or logits.shape != chosen[0].shape:
        return None
    scale, largest = logits[0].item() / _TINY, logits[1].item()
    if not (scale > 0 and largest > 0):
        return None
    softcap = largest if largest < scale * _HUGE / 2 else None
    fits = torch.allclose(
        logits,
        Head(None, scale=scale, softcap=softcap).scaled_and_capped(chosen[0]),
        rtol=1e-5,
        atol=0,
    )
    return {"scale": scale, "softcap": softcap} if fits else None


def _reproduces(trial: Trial, path: Path) -> bool:
    def logits(head: Head, *_: Tensor) -> list[Tensor]:
        return [head.scaled_and_capped(head.products().float())]

    batch = Batch(trial.ids[:1, : trial.lengths[0]], None, None)
    # The whole row, as the expected results had it, and with no word to the other ranks.
    (found,) = read(trial.model, dataclasses.replace(path, rows=Rows.WHOLE), batch, logits)
    return agree(found, trial.expected[0][:-1], trial.dtype)
