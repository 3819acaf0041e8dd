"""Cases for TRL."""

import itertools
from collections.abc import Iterator

import torch

from rlhf_ext.integrations._probe import Case, logits_and_ids


def entropies() -> Iterator[Case]:
    return ({"logits": logits, "chunk_size": 3} for logits, _ in logits_and_ids())


def logprobs() -> Iterator[Case]:
    masked = {"temperature": 0.5, "row_mask": torch.tensor([[1, 1, 0, 1, 0]] * 2)}
    choices: tuple[Case, ...] = ({}, masked, {"entropy_requires_grad": False})
    for (logits, ids), options in itertools.product(logits_and_ids(), choices):
        yield {"logits": logits, "index": ids} | options


def output_layers() -> Iterator[Case]:
    targets = torch.randint(37, (7,))
    # Padded, and with a repeat. The support holds the target, as a sampler's does.
    support, scored = torch.randint(37, (2, 7, 4))
    support[::2, 3], scored[1::2, 2:] = -1, -1
    support[:, 0], support[3, 1], scored[2:, 0] = targets, targets[3], targets[2:]
    choices: tuple[Case, ...] = (
        {},
        {"bias": torch.randn(37, requires_grad=True), "temperature": 0.7, "logit_scale": 0.6},
        {"final_logit_softcapping": 3.0, "temperature": 0.7, "logit_scale": 1.5},
        {"support_ids": support, "final_logit_softcapping": 3.0},
        {"score_ids": scored, "temperature": 0.7},
        {"support_ids": support, "score_ids": scored, "logit_scale": 0.6},
    )
    for options, outputs in itertools.product(choices, (("log_probs",), ("log_probs", "entropy"))):
        hidden, weight = (torch.randn(rows, 8, requires_grad=True) for rows in (7, 37))
        tensors = {"hidden": hidden, "weight": weight, "bias": None, "targets": targets}
        yield tensors | {"temperature": 1.0, "chunk_size": 16, "outputs": outputs} | options
