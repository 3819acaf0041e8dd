"""What a run trains and keeps: the policy, the critic, Adam, and any reference or teacher."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import _lm, _runs, hf
from rlhf_ext._errors import UserValueError
from rlhf_ext._settings import FORMAT, check_continues, migrated
from rlhf_ext.train._config import PPOConfig
from rlhf_ext.train._estimators import ESTIMATORS, Critic, NoAdvantages


class Models:
    """Sets up the models of a run on all ranks, and saves and loads them.

    Args:
        has_reward: without one, the loss is the teacher's alone, so there is no critic or penalty.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        teacher: Any,
        config: PPOConfig,
        has_reward: bool,
        ranks: _runs.Ranks,
    ) -> None:
        self.config, self.has_reward, self._ranks = config, has_reward, ranks
        has_penalty = has_reward and config.beta > 0
        if has_penalty and config.measure_kl is False:
            raise UserValueError(f"measure_kl must not be off, as beta is {config.beta:g}, not 0")
        came_in_bf16 = getattr(_lm.trainable(model, ranks), "dtype", None) == torch.bfloat16
        if not config.lora_rank:
            _lm.widen(model)
        self._frozen = frozen = (
            _lm.FrozenCopy(model, bool(config.lora_rank))
            if has_penalty or config.measure_kl
            else None
        )
        self._twins = (
            list(zip(model.modules(), frozen.model.modules(), strict=True)) if frozen else []
        )
        computing = dataclasses.replace(config, bf16=True) if came_in_bf16 else config
        self.policy = _lm.LanguageModel(model, computing)
        self.reference = frozen and _lm.LanguageModel(frozen.model, computing)
        self.teacher = None
        if teacher is not None:
            self.teacher = _lm.Teacher(teacher, self.policy, tokenizer, config.divergence)
            if ranks.count > 1:
                teacher.to(ranks.device)
        # Checkpoints before version 2 count a fresh adapter's random half too.
        weights = _lm.effective_weights(model), model.parameters()
        self._fingerprints = list(map(_runs.fingerprint, weights))
        if config.lora_rank:
            _lm.add_adapter(model, config.lora_rank, config.lora_alpha, config.seed)
            _lm.widen(model)

        kind = ESTIMATORS[config.advantage] if has_reward else NoAdvantages
        self.critic = Critic(self.policy.width, model.device) if kind.has_critic else None
        self.estimator = kind.of(config, ranks, self.critic)

        if sharded := config.fsdp and ranks.count > 1:
            for own in [model, frozen.model] if frozen and not frozen.shares else [model]:
                _runs.shard(own, _lm.layers_of(own, "fsdp"), ranks)
            self._share()
        # Checkpoints store the weights under these names.
        trained = {"model": model} | ({"value_head": self.critic} if self.critic else {})
        self.engine = _runs.Engine(trained, ranks, sharded)
        self.adam = _runs.Adam(
            self.engine.module, config.adam, config.max_grad_norm, ranks, config.weight_decay
        )

    def _share(self) -> None:
        if self._frozen:
            self._frozen.share()

    @contextlib.contextmanager
    def whole(self, policy: bool = True, reference: bool = True) -> Iterator[None]:
        """Lets each rank run these models on its own inside the block, even if they are sharded."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._share)
            if policy or (self._frozen and self._frozen.shares):
                stack.enter_context(hf.gathered(self.engine.module))
                self._share()
            if reference and self._frozen:
                stack.enter_context(hf.gathered(self._frozen.model))
            yield

    def reference_logprobs(self, sample: _lm.Sample) -> Tensor:
        """The reference's log-probs, or the sampler's if there is none. All ranks call it."""
        # While the policy is the reference, a pass would differ from the sampler's log-probs by
        # rounding alone. Whitening and Adam would scale that KL up to a full step.
        if not self.reference or self._policy_is_reference():
            return sample.generated.logprobs
        with self.whole(policy=False), self._ranks.together():
            return self.reference.logprobs(sample.episodes)

    @torch.no_grad()
    def divergences(self, episodes: _lm.Episodes) -> Tensor:
        """Each token's divergence from the teacher. The policy must be whole."""
        assert self.teacher
        result = torch.zeros_like(episodes.mask, dtype=torch.float32)
        for at, part in episodes.split(self.config.micro_batch_size):
            result[at] = self.policy.divergence(part, self.teacher.outputs(part))
        return result

    def _policy_is_reference(self) -> bool:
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
        run: dict[str, Any]
        run = {"starting_model": self._fingerprints[0], "config": dataclasses.asdict(self.config)}
        run |= {"has_teacher": True} if self.teacher else {}
        _runs.save_checkpoint(
            path, self.adam, self.estimator.state, defaults=FORMAT, **run, **progress
        )

    def load(self, path: Path) -> Mapping[str, Any]:
        """Restores a checkpoint, and returns the run's progress."""

        def check(saved: dict[str, Any]) -> None:
            # `defaults` is the settings' format. The first two did not save it.
            format = saved.get("defaults", 2 if "critic" in saved["config"] else 1)
            check_continues(self.config, migrated(saved["config"] | {"format": format}, "train"))
            if saved.get("has_teacher", False) != bool(self.teacher):
                how = "without" if self.teacher else "with"
                raise UserValueError(f"{path} is of a run {how} a teacher")

        state = _runs.load_checkpoint(path, self.adam, self._fingerprints, check)
        for name, tensor in state["others"].items():
            self.estimator.state[name].copy_(tensor)
        return state

    def export(self, tokenizer: Any, folder: Path) -> None:
        """Writes the policy for transformers. It replaces an earlier model, but nothing else."""
        self._ranks.on_main(lambda: _lm.check_can_export(self.policy.model, folder))
        chat = _lm.uses_chat(tokenizer, self.config)
        _lm.export(self.policy.model, tokenizer, folder, self._ranks, chat)
