"""What a run trains and keeps: the policy, its reference, the critic and Adam."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from rlhf_ext import _lm, _runs, hf
from rlhf_ext._settings import FORMAT, check_continues, migrated
from rlhf_ext.train._config import PPOConfig
from rlhf_ext.train._estimators import ESTIMATORS, Critic


class Models:
    """Sets up the models of a run on all ranks, and saves and loads them."""

    def __init__(self, model: Any, config: PPOConfig, ranks: _runs.Ranks) -> None:
        self.config, self._ranks = config, ranks
        came_in_bf16 = getattr(_lm.trainable(model, ranks), "dtype", None) == torch.bfloat16
        if not config.lora_rank:
            _lm.widen(model)
        self._frozen = _lm.FrozenCopy(model, bool(config.lora_rank))
        self._twins = list(zip(model.modules(), self._frozen.model.modules(), strict=True))
        computing = dataclasses.replace(config, bf16=True) if came_in_bf16 else config
        self.policy = _lm.LanguageModel(model, computing)
        self.reference = self.policy.running(self._frozen.model)
        # Checkpoints before version 2 count a fresh adapter's random half too.
        weights = _lm.effective_weights(self._frozen.model), self._frozen.model.parameters()
        self._fingerprints = list(map(_runs.fingerprint, weights))
        if config.lora_rank:
            _lm.add_adapter(model, config.lora_rank, config.seed)
            _lm.widen(model)

        kind = ESTIMATORS[config.advantage]
        self.critic = Critic(self.policy.width, model.device) if kind.has_critic else None
        self.estimator = kind.of(config, ranks, self.critic)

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
                stack.enter_context(hf.gathered(self.engine.module))
                self._frozen.share()
            if reference:
                stack.enter_context(hf.gathered(self._frozen.model))
            yield

    def policy_is_reference(self) -> bool:
        """Whether the policy still has the reference's weights. All ranks call it."""
        if self.config.lora_rank:  # A new adapter adds B @ A to a weight, and B starts at 0.
            halves = (weight for name, weight in self.adam.weights.items() if "lora_B" in name)
            return not any(_runs.whole(half).any() for half in halves)
        pairs = (
            (getattr(trained, name), weight)
            for trained, frozen in self._twins
            for name, weight in frozen.named_parameters(recurse=False)
        )
        return all(a is b or torch.equal(_runs.whole(a), _runs.whole(b)) for a, b in pairs)

    def save(self, path: Path, **progress: float) -> None:
        """Writes a checkpoint, with the run's `progress`."""
        run = {"starting_model": self._fingerprints[0], "config": dataclasses.asdict(self.config)}
        _runs.save_checkpoint(
            path, self.adam, self.estimator.state, defaults=FORMAT, **run, **progress
        )

    def load(self, path: Path) -> Mapping[str, Any]:
        """Restores a checkpoint, and returns the run's progress."""

        def check(saved: dict[str, Any]) -> None:
            # `defaults` is the settings' format. The first two did not save it.
            format = saved.get("defaults", 2 if "critic" in saved["config"] else 1)
            check_continues(self.config, migrated(saved["config"] | {"format": format}, "train"))

        state = _runs.load_checkpoint(path, self.adam, self._fingerprints, check)
        for name, tensor in state["others"].items():
            self.estimator.state[name].copy_(tensor)
        return state

    def export(self, tokenizer: Any, folder: Path) -> None:
        """Writes the policy for transformers. It replaces an earlier model, but nothing else."""
        self._ranks.on_main(lambda: _lm.check_can_export(self.policy.model, folder))
        chat = _lm.uses_chat(tokenizer, self.config)
        _lm.export(self.policy.model, tokenizer, folder, self._ranks, chat)
