"""`rlhf-ext train-reward`: trains a reward model on a file of preferences."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rlhf_ext import _data, _lm, _runs
from rlhf_ext._cli._common import run_command, say_example
from rlhf_ext._errors import UserValueError
from rlhf_ext._runs import CHECKPOINT, MODEL, Ranks
from rlhf_ext._settings import (
    CommandSettings,
    SamplingSettings,
    add_flags,
    group,
    prompt_column_setting,
    setting,
    task_of,
)
from rlhf_ext.feedback import _labels, _reward


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainRewardSettings(CommandSettings):
    """Labels and checkpoints."""

    command = "train-reward"

    labels: str = setting(
        "",
        "the file of labels: JSON, JSONL, CSV, TSV or Parquet (required)",
        may_change=True,
        holds="data",
    )
    prompt_column: str | None = prompt_column_setting()
    save_every: int = setting(500, "the number of steps between checkpoints", ge=1, may_change=True)
    training: _reward.RewardSettings = group()
    sampling: SamplingSettings = group()

    @classmethod
    def preset_values(cls, name: str) -> Mapping[str, Any]:
        return task_of(name) | {"batch_size": _reward.preset_batch_size(name)}


def train_reward(settings: TrainRewardSettings, ranks: Ranks) -> int:
    """Trains a reward model and saves it. Returns the signal that stopped it, or 0."""
    name, training, sampling = str(settings.run.model), settings.training, settings.sampling
    if not settings.labels:
        raise UserValueError("--labels is required: the file of preferences")
    with ranks.together():
        reader = _data.RowReader(settings.prompt_column)
        labels = _labels.read_labels(Path(settings.labels), _gpt2_decoder(name), reader)
        prompts = [label.prompt for label in labels]
        data = _reward.SplitLabels.of(labels, _hold_out(settings, prompts))

    with _runs.claimed(settings, ranks) as run:
        choices = ((x.prompt, x.responses, x.best, x.kind) for x in labels)
        run.check_same("labels", choices, settings.labels)
        checkpoint = run.out / CHECKPOINT
        if run.is_finished():
            ranks.on_main(lambda: checkpoint.unlink(missing_ok=True))
            return 0
        ranks.say(f"Training a reward model from {name} on {ranks.device.type}.")
        with ranks.together():
            start = _lm.load_causal_lm(name, ranks.device, new_head=True)
            sampler = _lm.TextSampler(*start, sampling, ranks)
        pairs = [(label.prompt, response) for label in labels for response in label.responses]
        sampler.text.check_seen_whole(*zip(*pairs, strict=True))
        samples = _reward.starting_samples(sampler, prompts, training.normalization_samples)
        del sampler, start  # Frees their memory for the reward model.
        with ranks.together():
            reward = _reward.RewardModel.untrained(name, sampling, ranks.device)
        if sampling.strict and sampling.max_prompt_tokens is None:
            for index, label in enumerate(labels):
                for response in label.responses:
                    reward.check_fits(label.prompt, index, response)
        first = next((label for label in labels if label.best is not None), labels[0])
        best = reward.encode(first.prompt, first.responses[first.best or 0])
        say_example(ranks, reward.tokenizer, "The first label", ("best", best))
        # The model, and the checkpoint with Adam's two moments while a newer one is written.
        saves = training.epochs * len(data.training) // training.batch_size // settings.save_every
        copies = 1 if training.lora_rank else 1 + 3 * min(saves, 2)
        ranks.on_main(lambda: _lm.check_can_save(reward.model, reward.tokenizer, run.out, copies))

        run.write_config()
        with _runs.stop_requests(ranks) as stop:
            saving = checkpoint, settings.save_every
            summary = _reward.fit(reward, data, samples, training, ranks, stop, *saving)
            if summary is None:
                return stop()
            _lm.export(reward.model, reward.tokenizer, run.out / MODEL, ranks)
            run.write_summary(summary)
            ranks.on_main(lambda: checkpoint.unlink(missing_ok=True))
    ranks.say(f"{_reward.described(summary)}\nTo use it: rlhf-ext train --reward {run.out}")
    return 0


def _hold_out(settings: TrainRewardSettings, prompts: list[_data.PromptLike]) -> _data.HoldOut:
    facts = _runs.saved_facts(Path(settings.run.out)) if settings.run.resume else {}
    share, seed = settings.training.held_out, settings.sampling.seed
    if (usual := _runs.hold_out_of(facts, share, seed)).rows(prompts):
        return usual
    # Labels that a run of `train` collected have none of the prompts that it held out.
    return _runs.hold_out_of(facts, _data.HELD_OUT, seed).among_the_rest(share)


def _gpt2_decoder(model: str) -> Callable[[list[int]], str]:
    """Returns a function that decodes GPT-2's token ids.

    It uses the model's own tokenizer if that is GPT-2's, which saves a download.
    """

    @functools.cache
    def tokenizer() -> Any:
        own = _lm.load_tokenizer(model)
        is_gpt2 = own.convert_ids_to_tokens([13, 198]) == [".", "Ċ"] and own.eos_token_id == 50256
        return own if is_gpt2 else _lm.load_tokenizer("openai-community/gpt2")

    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    return lambda ids: tokenizer().decode(ids, **options)


add_arguments = functools.partial(add_flags, kind=TrainRewardSettings)
run = functools.partial(run_command, TrainRewardSettings, train_reward)
