"""Training a reward model on comparisons, with the best-of-K loss."""

import functools
import itertools
import random
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf_ext._data import HELD_OUT, OPENINGS, HoldOut, PromptLike, read_prompts, shuffled, text_of
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm import TextSampler
from rlhf_ext._runs import (
    Adam,
    Engine,
    Pass,
    Ranks,
    Stop,
    fingerprint,
    load_checkpoint,
    save_checkpoint,
)
from rlhf_ext._settings import MOST_ROWS, SUMMARY_PRESETS, Settings, lora_rank_setting, setting
from rlhf_ext.feedback._labels import Comparison, Label, comparisons_of
from rlhf_ext.feedback._reward._model import RewardModel
from rlhf_ext.hf import batches_of_rows

Samples = tuple[list[PromptLike], list[str]]  # Prompts, and the starting model's responses.


@dataclass(frozen=True, kw_only=True)
class RewardSettings(Settings):
    """Training the reward model."""

    batch_size: int = setting(8, "the number of labels in a step of the reward model", ge=1)
    epochs: int = setting(1, "the number of the reward model's passes over the labels", ge=1)
    learning_rate: float = setting(
        1.77e-5,
        "the reward model's first learning rate. It decays linearly to 0",
        gt=0,
        may_change=True,
    )
    lora_rank: int | None = lora_rank_setting()
    held_out: float = setting(
        HELD_OUT,
        "the share of prompts whose labels are kept to measure the reward model's accuracy",
        ge=0,
        le=0.9,
    )
    normalization_samples: int = setting(
        256,
        "the number of the starting model's responses whose scores are brought to "
        "mean 0 and variance 1",
        ge=2,
        le=MOST_ROWS,
    )


def preset_batch_size(preset: str) -> int:
    """The paper's number of labels in a step, for that task."""
    return 32 if preset in SUMMARY_PRESETS else 8


@dataclass(frozen=True)
class SplitLabels:
    """Comparisons to train on and to hold out, and the counts of the labels they came from."""

    training: list[Comparison]
    held_out: list[Comparison]
    counts: dict[str, object]

    @classmethod
    def of(cls, labels: Sequence[Label], hold_out: HoldOut) -> "SplitLabels":
        """Turns labels into comparisons, and holds out those of some prompts."""
        comparisons, counts = comparisons_of(labels)
        if not comparisons:
            raise UserValueError(
                f"all {len(labels)} labels are ties, unscored, or between identical responses"
            )
        held = hold_out.rows(c.prompt for c in comparisons)
        if not held:  # The prompts are too few, so the accuracy is measured on unseen responses.
            texts = (map(text_of, [c.prompt, *c.responses]) for c in comparisons)
            held = hold_out.rows(map(" ".join, texts))
        training = [c for row, c in enumerate(comparisons) if row not in held]
        return cls(training, [comparisons[row] for row in sorted(held)], counts)


def starting_samples(sampler: TextSampler, prompts: Sequence[PromptLike], count: int) -> Samples:
    """Samples `count` responses of the starting model, on which a reward model is normalised."""
    # A label's prompt is empty if it was taken from two responses with no common start.
    usable = [prompt for prompt in prompts if text_of(prompt).strip()] or [*read_prompts(OPENINGS)]
    chosen = list(itertools.islice(shuffled(usable, "normalization"), count))
    return chosen, sampler.texts(chosen, "normalization", resample=False)


def best_of_k_loss(scores: Tensor, votes: Sequence[float]) -> Tensor:
    """The cross-entropy of the votes under the softmax of the scores.

    With one vote, that is logsumexp of the scores minus the chosen one.
    """
    return torch.nn.functional.cross_entropy(scores, scores.new_tensor(votes))


def _passes(reward: RewardModel, batch: Sequence[Comparison], ranks: Ranks) -> list[Pass]:
    """This rank's passes over `batch`. With no label of its own, it makes one that adds nothing."""
    own = ranks.share(batch)
    own, weight = (own, 1) if own else (batch[:1], 0)
    rows = [[reward.encode(c.prompt, text) for text in c.responses] for c in own]

    def loss_of(group: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
        scores = reward.scores([row for i in group for row in rows[i]])
        parts = scores.split([len(rows[i]) for i in group])
        losses = map(best_of_k_loss, parts, (own[i].votes for i in group))
        loss = torch.stack(list(losses)).sum() / len(batch) * weight
        return loss, {"loss": loss}

    # A label's responses must be in the same pass.
    most = reward.config.micro_batch_size
    size = most and max(most // max(map(len, rows)), 1)
    groups = batches_of_rows([max(some, key=len) for some in rows], size)
    return [functools.partial(loss_of, group) for group in groups]


def fit(
    reward: RewardModel,
    data: SplitLabels,
    samples: Samples,
    settings: RewardSettings,
    ranks: Ranks,
    stop: Stop,
    checkpoint: Path | None = None,
    save_every: int = 1,
) -> dict[str, Any] | None:
    """Trains the reward model. Returns a summary, or None if a signal stopped it.

    It resumes from `checkpoint` if that exists.
    """
    cuts = _cuts(reward, data.training + data.held_out)
    reward.normalize(*samples, ranks)
    with reward.adapted(settings.lora_rank):
        if not _take_steps(reward, data, settings, ranks, stop, checkpoint, save_every):
            return None
    reward.normalize(*samples, ranks)
    sizes = {"trained_on": len(data.training), "held_out": len(data.held_out)}
    return {**data.counts, **cuts, **sizes, **_accuracy(reward, data.held_out, ranks)}


def _cuts(reward: RewardModel, comparisons: Sequence[Comparison]) -> dict[str, int]:
    """Counts the comparisons that the model does not read whole, and warns of them."""
    shortened = alike = 0
    for one in comparisons:
        rows = {tuple(reward.encode(one.prompt, text)) for text in one.responses}
        is_cut = reward.shortened(one.prompt).text != text_of(one.prompt)
        shortened += is_cut or reward.longest in map(len, rows)
        alike += len(rows) < len(one.responses)
    if shortened or alike:
        warnings.warn(
            f"Of {len(comparisons)} comparisons, {shortened} are cut to max_prompt_tokens or to "
            f"the model's context, and {alike} have responses that read the same to the model.",
            stacklevel=1,
        )
    return {"cut": shortened, "identical_as_read": alike}


def _take_steps(
    reward: RewardModel,
    data: SplitLabels,
    settings: RewardSettings,
    ranks: Ranks,
    stop: Stop,
    checkpoint: Path | None,
    save_every: int,
) -> bool:
    """Returns whether it took all steps, and was not stopped."""
    from tqdm import tqdm

    engine, start = Engine({"model": reward.model}, ranks), fingerprint(reward.model.parameters())
    adam = Adam(reward.model, "tensorflow", None, ranks)
    if checkpoint and ranks.on_main(checkpoint.exists):
        load_checkpoint(checkpoint, adam, [start])

    batches = []
    for epoch in range(settings.epochs):
        order = random.Random(f"{reward.config.seed} {epoch}").sample(
            data.training, len(data.training)
        )
        batches += [
            order[i : i + settings.batch_size] for i in range(0, len(order), settings.batch_size)
        ]
    quiet = not ranks.is_main
    with tqdm(
        desc="reward model", initial=adam.steps, total=len(batches), unit="step", disable=quiet
    ) as bar:
        for batch in batches[adam.steps :]:
            with ranks.together():
                passes = _passes(reward, batch, ranks)
            loss = engine.backward(passes)["loss"]
            adam.step(settings.learning_rate * (1 - adam.steps / len(batches)))
            bar.set_postfix_str(f"loss {loss:.2f}", refresh=False)
            bar.update()
            stopping = stop()
            if checkpoint and (stopping or adam.steps % save_every == 0):
                save_checkpoint(checkpoint, adam, starting_model=start)
            if stopping:
                return False
    return True


def _accuracy(reward: RewardModel, held_out: Sequence[Comparison], ranks: Ranks) -> dict[str, Any]:
    if not held_out:
        return dict.fromkeys(("accuracy", "chance", "accuracy_of_length"))
    prompts = [c.prompt for c in held_out for _ in c.responses]
    scores = reward.shared_scores(prompts, [text for c in held_out for text in c.responses], ranks)
    lengths = scores.new_tensor([len(text_of(x)) for c in held_out for x in c.responses])

    def accuracy(of: Tensor) -> float:
        parts = zip(of.split([len(c.votes) for c in held_out]), held_out, strict=True)
        # Responses that tie for the top score share the credit.
        return statistics.fmean(s.new_tensor(c.votes)[s == s.max()].mean().item() for s, c in parts)

    return {
        "accuracy": accuracy(scores),
        "accuracy_of_length": accuracy(lengths),
        "chance": statistics.fmean(1 / len(c.votes) for c in held_out),
    }


def described(summary: dict[str, Any]) -> str:
    """Formats the summary that `fit` returns, for the terminal."""
    kinds = ", ".join(f"{count} {kind}" for kind, count in summary["kinds"].items())
    text = (
        f"{summary['labels']} labels (by kind of labeler: {kinds}). Left out: {summary['ties']} "
        f"ties, and {summary['identical']} between identical responses."
    )
    if summary["accuracy"] is None:
        return text
    figures = (
        "{accuracy:.1%} of the time on {held_out} held out. Chance is {chance:.1%}, and the "
        "longest is the best {accuracy_of_length:.1%} of the time."
    )
    return f"{text}\nThe reward model picks the best " + figures.format(**summary)
