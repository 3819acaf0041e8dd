"""What a run trains and keeps: the policy, its reference, the critic and Adam."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from rlhf_ext import _lm, _runs
from rlhf_ext._errors import UserValueError
from rlhf_ext._settings import as_stored, check_continues
from rlhf_ext.train._config import PPOConfig
from rlhf_ext.train._critic import Critic, Ridge


class Models:
    """Sets up the models of a run on all ranks, and saves and loads them."""

    def __init__(self, model: Any, config: PPOConfig, ranks: _runs.Ranks) -> None:
        self.config, self._ranks = config, ranks
        self._frozen = _lm.FrozenCopy(_lm.trainable(model, ranks), bool(config.lora_rank))
        self.policy = _lm.LanguageModel(model, config)
        self.reference = self.policy.running(self._frozen.model)
        # Checkpoints before version 2 count a fresh adapter's random half too.
        weights = _lm.effective_weights(self._frozen.model), self._frozen.model.parameters()
        self._fingerprints = list(map(_runs.fingerprint, weights))
        if config.lora_rank:
            _lm.add_adapter(model, config.lora_rank, config.seed)

        has_critic = config.advantage == "gae"
        self.critic = Critic(self.policy.width, model.device) if has_critic else None
        self.ridge = Ridge(self.critic, ranks) if self.critic and config.critic == "ridge" else None

        if sharded := config.fsdp and ranks.count > 1:
            for own in [model] if self._frozen.shares else [model, self._frozen.model]:
                _runs.shard(own, _lm.layers_of(own, "fsdp"), ranks)
            self._frozen.share()
        # Checkpoints store the weights under these names.
        trained = {"model": model} | ({"value_head": self.critic} if self.critic else {})
        self.engine = _runs.Engine(trained, ranks, sharded)
        self.adam = _runs.Adam(self.engine.module, config.adam, config.max_grad_norm, ranks)

    @contextlib.contextmanager
    def whole(self, policy: bool = True, reference: bool = True) -> Iterator[None]:
        """Lets each rank run these models on its own inside the block, even if they are sharded."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._frozen.share)
            if policy or self._frozen.shares:
                stack.enter_context(_runs.gathered(self.engine.module))
                self._frozen.share()
            if reference:
                stack.enter_context(_runs.gathered(self._frozen.model))
            yield

    def save(self, path: Path, **progress: float) -> None:
        """Writes a checkpoint, with the run's `progress`."""
        run = {"starting_model": self._fingerprints[0], "config": dataclasses.asdict(self.config)}
        _runs.save_checkpoint(path, self.adam, self._others, **run, **progress)

    def load(self, path: Path) -> Mapping[str, Any]:
        """Restores a checkpoint, and returns the run's progress."""
        config = self.config

        def check(saved: dict[str, Any]) -> None:
            nonlocal config
            earlier = as_stored(PPOConfig, saved["config"])
            if "critic" not in saved["config"]:  # The program that wrote it could not ask for one.
                config = dataclasses.replace(config, critic=earlier["critic"])
            check_continues(config, earlier)

        state = _runs.load_checkpoint(path, self.adam, self._fingerprints, check, self._others)
        self.config, self.ridge = config, self.ridge if config.critic == "ridge" else None
        return state

    def export(self, tokenizer: Any, folder: Path) -> None:
        """Writes the policy for transformers. It replaces an earlier one, but nothing else."""
        marks = ("config.json", "adapter_config.json")
        with self._ranks.together():
            in_use = folder.is_file() or any(folder.glob("*"))
            if in_use and not any((folder / mark).exists() for mark in marks):
                raise UserValueError(f"{folder} must be new, empty or a saved model")
        _lm.export(self.policy.model, tokenizer, folder, self._ranks)

    @property
    def _others(self) -> Mapping[str, Tensor]:
        return self.ridge.state if self.ridge else {}
