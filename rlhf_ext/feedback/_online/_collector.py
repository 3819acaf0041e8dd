"""Collects labels during PPO, and trains the reward model again when that is due."""

import functools
import itertools
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlhf_ext._data import HoldOut, PromptLike, shuffled
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm import TextSampler, check_can_save
from rlhf_ext._runs import Stop
from rlhf_ext.feedback import _labels, _reward
from rlhf_ext.feedback._labelers import (
    Labeler,
    shuffled_query,
)
from rlhf_ext.feedback._labels import KINDS, Query
from rlhf_ext.feedback._online._learned import OnlineReward
from rlhf_ext.feedback._online._schedule import Schedule
from rlhf_ext.train import PPOTrainer

_QUERIES_AT_ONCE = 32
_BAR_DELAY = 5  # Seconds. Most steps add too few queries to need a bar.
_REPEATS = 5
_TRIED = 32  # Responses that a reward model is tried on.
_RUNNING = 100  # Validation queries in the running win rate.


class LabelCollector:
    """Collects labels and retrains the reward model, on a schedule set by the trainer's step."""

    def __init__(
        self,
        reward: OnlineReward,
        trainer: PPOTrainer,
        model: Any,
        tokenizer: Any,
        prompts: Sequence[PromptLike],
        hold_out: HoldOut,
    ) -> None:
        """`prompts` are those that `hold_out` has left for training."""
        run, settings, config = reward.run, reward.settings, trainer.config
        self._reward, self._trainer, self._prompts = reward, trainer, prompts
        self._settings, self._ranks = settings, run.ranks
        self._hold_out = hold_out.among_the_rest(settings.training.held_out)
        self._schedule = Schedule(
            settings.initial_labels or max(settings.total_labels // 2, 2),
            settings.total_labels,
            config.steps,
            settings.label_lookahead,
            settings.retrainings,
        )
        self._order, self._asked = shuffled(prompts, f"{config.seed} queries"), list[PromptLike]()
        reward.judge.prompts = self._asked
        with trainer.gathered():
            self._policy = TextSampler(model, tokenizer, config, run.ranks)
            self._reference = TextSampler(trainer.reference_model, tokenizer, config, run.ranks)
        self._samples: _reward.Samples | None = None
        if reward.summary["round"] < 0:
            self._try_reward_model()
        # A run of version 1 has marked no step before its first reward model with an id.
        elif "run" in reward.summary and trainer.step > reward.summary["step"]:
            marked = run.ranks.on_main(lambda: _labels.Store(run.out).steps_marked())
            if marked < trainer.step:
                path = run.out / _labels.STORE_FILE
                raise UserValueError(f"{path} is older than the run's checkpoint")
        chat = self._policy.text.chat
        self._labeler = Labeler(reward.judge, run, settings.total_labels, config, chat)
        self._last_round = self._schedule.round(config.steps - 1)
        is_read = reward.summary["round"] >= self._last_round
        last_read = reward.summary.get("last_event", 0) if is_read else 0
        run.ranks.on_main(lambda: self._labeler.store.note(last_read=last_read))
        run.ranks.say(f"Collecting labels from {reward.judge.name}.")

    def catch_up(self, stop: Stop) -> dict[str, float]:
        """Gets the labels and the reward model that the next step needs. Returns their metrics.

        A step that is taken again, after a kill, gets the labels and the model that it had.
        """
        schedule, store = self._schedule, self._labeler.store
        step = min(self._trainer.step, schedule.steps - 1)  # None comes after the last.
        # More steps stretch the schedule, which must not bring back an earlier model.
        latest = self._reward.summary["round"]
        round, due = max(schedule.round(step), latest), schedule.due(step)
        is_repeated = self._ranks.on_main(store.steps_marked) > step
        is_last = round >= self._last_round
        while True:  # A label may be taken back just after the wait for it has ended.
            if not is_repeated:
                self._collect(schedule.to_request(step), due, stop)
            if stop():
                return {}
            mark, is_repeated = self._ranks.on_main(lambda: store.mark(step, round, due)), False
            if not mark:
                continue
            # Labels that give no model raise here, before they are kept, so later ones can help.
            data = self._training_labels(mark) if mark.round != latest else None
            if self._ranks.on_main(functools.partial(store.keep, step, mark, is_last)):
                break
        if data:
            self._retrain(data, mark, stop)
        return self._ranks.on_main(lambda: self._metrics(store.answers(mark.event)))

    def finish(self) -> str:
        """Tells the page that the run is done. Returns a summary of the labels for the terminal."""
        self._labeler.announce("done")
        metrics = self._metrics(self._labeler.answers())
        by = ", ".join(f"{n} {kind}" for kind in KINDS if (n := metrics[f"labels_{kind}"]))
        lines = ["", f"Labels by kind of labeler: {by}."]
        if "win_rate" in metrics:
            last = min(metrics["validation_queries"], _RUNNING)
            lines += [
                f"The policy won {metrics['win_rate']:.0%} of the last {last} validation queries."
            ]
        if "agreement" in metrics:
            text = "Agreement on {repeated_queries} repeated queries: {agreement:.0%}."
            lines += [text.format(**metrics)]
        return "\n".join(lines)

    def _collect(self, to_ask: int, due: int, stop: Stop) -> None:
        """Asks until `to_ask` queries are out, and waits until `due` are answered."""
        from tqdm import tqdm

        labeler, quiet = self._labeler, not self._ranks.is_main
        asked = labeler.counts().asked
        with tqdm(
            desc="queries",
            initial=asked,
            total=to_ask,
            delay=_BAR_DELAY,
            leave=False,
            disable=quiet,
        ) as bar:
            while not stop():
                counts = labeler.counts()
                self._prompts_up_to(counts.made)
                bar.update(counts.asked - bar.n)
                if (short := to_ask - counts.asked) > 0:
                    labeler.ask(self._queries(counts.made, min(short, _QUERIES_AT_ONCE)))
                labeler.work(stop)
                if short <= 0 and counts.answered >= due:
                    break
                if short <= 0:
                    labeler.wait(counts, lambda now: due - now.answered, stop)

    def _prompts_up_to(self, count: int) -> list[PromptLike]:
        """The whole prompts of the first `count` queries. The store keeps only their text."""
        self._asked += itertools.islice(self._order, max(count - len(self._asked), 0))
        return self._asked

    def _queries(self, first: int, count: int) -> list[Query]:
        """Samples `count` new queries, numbered from `first`."""
        settings, config = self._settings, self._trainer.config
        ids = range(first, first + count)
        prompts = self._prompts_up_to(first + count)[first : first + count]

        def drawn(what: str, id: int, share: float) -> bool:
            return random.Random(f"{config.seed} {what} {id}").random() < share

        # Before the first step the policy is the reference, and there is nothing to validate.
        share = settings.validation_share if self._trainer.step else 0
        others = [2 * drawn("validation", id, share) for id in ids]
        resample = settings.labeling.resample
        resample = config.cut_off != "score" if resample is None else resample

        def sampled(sampler: TextSampler, name: str, counts: list[int]) -> list[list[str]]:
            repeated = [prompt for prompt, n in zip(prompts, counts, strict=True) for _ in range(n)]
            texts = iter(sampler.texts(repeated, f"{name} {first}", resample))
            return [list(itertools.islice(texts, n)) for n in counts]

        with self._trainer.gathered():
            new = sampled(self._policy, "policy", [4 - n for n in others])
            old = sampled(self._reference, "reference", others)
        wanted = [_REPEATS if drawn("repeat", id, settings.repeat_share) else 1 for id in ids]
        return list(
            map(shuffled_query, ids, prompts, new, old, wanted, itertools.repeat(config.seed))
        )

    def _untrained(self, round: int) -> _reward.RewardModel:
        """A new reward model. The first call also samples the responses that normalise one."""
        count, ranks = self._settings.training.normalization_samples, self._ranks
        if not self._samples:
            with self._trainer.gathered():
                self._samples = _reward.starting_samples(self._reference, self._prompts, count)
        with ranks.together():
            name = str(self._reward.run.settings.run.model)
            return _reward.RewardModel.untrained(name, self._trainer.config, ranks.device, round)

    def _try_reward_model(self) -> None:
        """Does with a reward model all that may fail, before anyone has spent time on labels."""
        model, out = self._untrained(0), self._reward.run.out
        assert self._samples
        self._ranks.on_main(lambda: check_can_save(model.model, model.tokenizer, out, copies=2))
        with model.adapted(self._settings.training.lora_rank):
            prompts, responses = self._samples
            model.normalize(prompts[:_TRIED], responses[:_TRIED], self._ranks)

    def _training_labels(self, mark: _labels.Mark) -> _reward.SplitLabels:
        """The labels that the reward model of `mark` is trained on."""
        answers = self._ranks.on_main(lambda: self._labeler.store.answers(mark.round_event))
        prompts = self._prompts_up_to(self._labeler.counts().made)
        labels = [replace(one.label(), prompt=prompts[one.query.id]) for one in answers]
        return _reward.SplitLabels.of(labels, self._hold_out)

    def _retrain(self, data: _reward.SplitLabels, mark: _labels.Mark, stop: Stop) -> None:
        """Trains a new reward model, from the starting model."""
        training, ranks = self._settings.training, self._ranks
        model = self._untrained(mark.round)
        assert self._samples
        if summary := _reward.fit(model, data, self._samples, training, ranks, stop):
            seen = {"round": mark.round, "step": mark.round_step, "last_event": mark.round_event}
            self._reward.replace(model, summary | seen)
            ranks.say(_reward.described(summary))

    def _metrics(self, answers: Sequence[_labels.Answer]) -> dict[str, float]:
        outcomes = _labels.wins(answers)
        agreement, repeated = _labels.agreement(answers)
        metrics = {
            **{f"labels_{kind}": sum(a.kind == kind for a in answers) for kind in KINDS},
            "labels_due": self._schedule.due(self._trainer.step),
            "reward_round": self._reward.summary["round"],
            "reward_accuracy": self._reward.summary.get("accuracy"),
            "reward_held_out": self._reward.summary.get("held_out") or None,
            "validation_queries": len(outcomes),
            "win_rate": _labels.interval(outcomes[-_RUNNING:])[0] if outcomes else None,
            "repeated_queries": repeated,
            "agreement": agreement,
        }
        return {name: value for name, value in metrics.items() if value is not None}
