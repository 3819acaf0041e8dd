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
        {"vocab_size": 30, "targets": targets % 30, "bias": torch.randn(37, requires_grad=True)},
    )
    for options, outputs in itertools.product(choices, (("log_probs",), ("log_probs", "entropy"))):
        hidden, weight = (torch.randn(rows, 8, requires_grad=True) for rows in (7, 37))
        tensors = {"hidden": hidden, "weight": weight, "bias": None, "targets": targets}
        yield tensors | {"temperature": 1.0, "chunk_size": 16, "outputs": outputs} | options


def divergences() -> Iterator[Case]:
    labels = torch.tensor([[3, -100, 0, 1, -100]] * 2)
    choices: tuple[Case, ...] = (
        {},
        {"labels": labels, "temperature": 0.7},
        {"labels": labels, "num_items_in_batch": 11},
        {"reduction": "sum"},
    )
    for beta, options in itertools.product((0.0, 0.3, 1.0), choices):
        student, teacher = torch.randn(2, 5, 37, requires_grad=True), torch.randn(2, 5, 37)
        yield {"student_logits": student, "teacher_logits": teacher, "beta": beta} | options


def chunked_divergences() -> Iterator[Case]:
    choices: tuple[Case, ...] = (
        {},
        {"student_lm_head_bias": torch.randn(37, requires_grad=True), "num_items_in_batch": 11},
        {"teacher_lm_head_bias": torch.randn(37), "student_logit_scale": 0.6, "temperature": 0.7},
        {"student_final_logit_softcapping": 3.0, "teacher_logit_scale": 1.5},
        {"teacher_final_logit_softcapping": 2.0, "student_logit_scale": 0.6},
        {"vocab_size": 30, "teacher_lm_head_bias": torch.randn(37)},
    )
    for beta, options in itertools.product((0.0, 0.3, 1.0), choices):
        yield {
            "student_hidden_states": torch.randn(2, 5, 8, requires_grad=True),
            "teacher_hidden_states": torch.randn(2, 5, 6),
            "student_lm_head_weight": torch.randn(37, 8, requires_grad=True),
            "teacher_lm_head_weight": torch.randn(37, 6),
            "completion_mask": torch.tensor([[1, 1, 0, 1, 0]] * 2),
            "beta": beta,
        } | options
