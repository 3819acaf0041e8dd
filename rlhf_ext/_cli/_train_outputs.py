"""What `rlhf-ext train` leaves behind: checkpoints, the model, and responses for people to read."""

import itertools
import random
from collections.abc import Sequence
from typing import Any

from rlhf_ext._cli._common import printable
from rlhf_ext._cli._train_samples import Measures, responses_of, show
from rlhf_ext._data import PromptLike, text_of, unsigned_zeros
from rlhf_ext._lm import Completion, Rewards, export, uses_chat
from rlhf_ext._runs import (
    AFTER,
    BEFORE,
    CHECKPOINT,
    MODEL,
    Ranks,
    Response,
    Run,
    read_samples,
    score_again,
    write_samples,
)
from rlhf_ext.feedback._online import OnlineReward
from rlhf_ext.train import PPOConfig, PPOTrainer, Rollout


def seed_all(config: PPOConfig, step: int, ranks: Ranks) -> None:
    """Seeds the global generators, so that a reward that uses them repeats in a resumed run."""
    from transformers import set_seed

    set_seed(random.Random(f"{config.seed} {step} {ranks.index}").getrandbits(32))


class Outputs:
    """Writes a run's checkpoints, model and samples. All ranks call its methods."""

    def __init__(
        self,
        run: Run,
        trainer: PPOTrainer,
        model: Any,
        tokenizer: Any,
        prompts: Sequence[PromptLike],
        held_out: Sequence[PromptLike],
        episodes: int,
        learned: OnlineReward | None,
        unseen: Sequence[PromptLike],
        measures: Measures,
    ) -> None:
        self._measures = measures
        self._run, self._trainer, self._model, self._tokenizer = run, trainer, model, tokenizer
        self._prompts, self._episodes = held_out or prompts, episodes
        count = min(len(held_out), episodes)
        self._source = f"{count} prompts held out" if held_out else "the training prompts"
        self._saved_step, self._learned = trainer.step, learned
        self._unseen, self._evaluations = unseen, dict[int, dict[str, float]]()

    def evaluation(self) -> dict[str, float]:
        """The metrics on `eval_prompts` after the present step. Empty if there are none."""
        if self._unseen and (step := self._trainer.step) not in self._evaluations:
            self._evaluations[step] = self._trainer.evaluate(self._unseen)
        return self._evaluations.get(self._trainer.step, {})

    def begin(self) -> None:
        """Saves the settings, and in a new run the untrained model's responses."""
        # Sampling comes first: a reward that fails on these leaves the folder free.
        before = self._sample_held_out() if self._trainer.step == 0 else []
        if self._trainer.step == 0:
            self._say_evaluation()
        self._run.write_config()
        self._keep(BEFORE, before, self._source)

    def save(self, latest: Rollout | None, with_model: bool = False) -> None:
        """Saves a checkpoint and the responses in `latest`, unless this step is already saved.

        `with_model` also exports the model.
        """
        out, ranks, step = self._run.out, self._run.ranks, self._trainer.step
        if latest is not None and step != self._saved_step:
            self._trainer.save(out / CHECKPOINT, rewind=True)
            self._saved_step = step
            self._keep(AFTER, self._responses(latest), f"the prompts of step {step}")
        if step and with_model:
            chat = uses_chat(self._tokenizer, self._trainer.config)
            export(self._model, self._tokenizer, out / MODEL, ranks, chat)
            ranks.say(f"The model after step {step} is in {out / MODEL}.")

    def finish(self) -> None:
        """Saves the trained model's responses, and prints some beside the untrained one's."""
        self._keep(AFTER, self._sample_held_out(), self._source)
        self._run.ranks.on_main(self._score_before_again)
        if self._run.ranks.is_main and self._episodes:
            before, after = (read_samples(self._run.out / name) for name in (BEFORE, AFTER))
            if before and after:
                show(before, after)
        self._say_evaluation()

    def _say_evaluation(self) -> None:
        if found := self.evaluation():
            means = ", ".join(
                f"{key.removeprefix('eval/')} {unsigned_zeros(f'{x:.3f}')}"
                for key, x in found.items()
            )
            self._run.ranks.say(
                f"On --eval-prompts after {self._trainer.step} steps: {printable(means)}."
            )

    def _score_before_again(self) -> None:
        """Scores the untrained model's responses by the last reward model, as the others are."""
        if not (reward := self._learned):
            return
        whole = {text_of(prompt): prompt for prompt in self._prompts}  # The file keeps only text.

        def score(prompts: list[str], responses: list[str]) -> list[float]:
            completions = [Completion.stored(text) for text in responses]
            return Rewards(reward)([whole.get(x, x) for x in prompts], completions).total.tolist()

        score_again(self._run.out / BEFORE, score, reward.summary["round"])

    def _responses(self, rollout: Rollout, is_fresh: bool = False) -> list[Response]:
        """All ranks' responses as plain data. `is_fresh` if the present weights drew them."""
        trainer, (has_score, has_teacher) = self._trainer, self._measures
        divergences = trainer.divergences(rollout) if has_teacher and is_fresh else None
        own = responses_of(rollout, self._tokenizer, trainer.config, has_score, divergences)
        return self._run.ranks.joined(own)

    def _sample_held_out(self) -> list[Response]:
        trainer, ranks = self._trainer, self._run.ranks
        seed_all(trainer.config, trainer.step, ranks)
        endless, left = itertools.cycle(self._prompts), self._episodes
        responses: list[Response] = []
        while left > 0:
            size = max(min(left, trainer.config.batch_size), ranks.count)
            prompts = ranks.share(list(itertools.islice(endless, size)))
            responses += self._responses(
                trainer.rollout(prompts, samples_per_prompt=1), is_fresh=True
            )
            left -= size
        return responses

    def _keep(self, name: str, responses: list[Response], source: str) -> None:
        config, path = self._trainer.config, self._run.out / name
        facts = {"step": self._trainer.step, "source": source}
        facts |= {"gamma": config.gamma, "lam": config.lam, "treatment": config.cut_off}
        facts |= {"advantage": config.advantage}
        if name == BEFORE and responses and self._unseen:  # Later ones are among the metrics.
            # A resumed run may change these, and its evaluations then do not compare with this.
            digest = self._run.facts["eval_prompts_sha256"]
            then = {"eval_prompts_sha256": digest, "eval_temperature": config.eval_temperature}
            facts |= {"evaluation": self.evaluation(), "evaluated_with": then}
        if self._learned:
            facts |= {"reward_round": self._learned.summary["round"]}
        if responses:
            self._run.ranks.on_main(lambda: write_samples(path, responses, **facts))
