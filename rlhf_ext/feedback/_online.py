"""`rlhf-ext train`, with a reward model: one trained before, or one that learns from a labeler."""

import dataclasses
import itertools
import json
import random
from typing import Any

from rlhf_ext.feedback import _fitting, _statistics, _store
from rlhf_ext.feedback._labelers import Labeler, shuffled_query
from rlhf_ext.feedback._labels import KINDS
from rlhf_ext.feedback._reward_model import RewardModel, as_trained
from rlhf_ext.feedback._schedule import Schedule
from rlhf_ext.feedback._settings import Tuning
from rlhf_ext.feedback._store import Query
from rlhf_ext.feedback._writer import Writer
from rlhf_ext.train import _models, _options
from rlhf_ext.train._command import Run
from rlhf_ext.train._files import replacing
from rlhf_ext.train._folder import MODEL, SUMMARY
from rlhf_ext.train._prompts import shuffled
from rlhf_ext.train._rewards import Reward
from rlhf_ext.train._sampling import Sampler
from rlhf_ext.train._settings import Training
from rlhf_ext.train._signals import Stop
from rlhf_ext.train._sources import reward_of
from rlhf_ext.train._text import uses_chat

REWARD = "reward"
_QUERIES_AT_ONCE = 32
_BAR_DELAY = 5  # Seconds. Most steps add too few queries to need a bar.
_REPEATS = 5
_RUNNING = 100  # Validation queries in the running win rate.


class FixedRun(Run[Training]):
    def make_reward(self) -> Reward:
        return as_trained(super().make_reward())


class OnlineRun(Run[Tuning]):
    files = (_store.FILE, REWARD)

    def make_reward(self) -> Reward:
        settings = self.settings
        chat = uses_chat(self.tokenizer, settings)
        self._labeler = Labeler(settings, settings, chat, self.ranks)
        initial = settings.initial_labels or max(settings.total_labels // 2, 2)
        self._schedule = Schedule(
            initial,
            settings.total_labels,
            settings.steps,
            settings.label_lookahead,
            settings.retrainings,
        )
        self._started = False
        self._summary: dict[str, Any] = {"round": -1}
        if (self.out / REWARD).exists():
            self._summary = json.loads((self.out / REWARD / SUMMARY).read_text("utf-8"))
            self._reward = as_trained(
                reward_of(str(self.out / REWARD), None, self.ranks.device, settings, chat)
            )
        return lambda prompts, responses: self._reward(prompts, responses)

    def prepare(self, stop: Stop) -> dict[str, float]:
        if not self._started:
            self._start()
        step = self.trainer.step
        self._collect(self._schedule.to_request(step), self._schedule.due(step), stop)
        if not stop() and self._summary["round"] < self._schedule.round(step):
            self._retrain(self._schedule.round(step), stop)
        return self.ranks.on_main(self._metrics)

    def _collect(self, to_ask: int, due: int, stop: Stop) -> None:
        from tqdm import tqdm

        labeler, quiet = self._labeler, not self.ranks.is_main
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
                bar.update(counts.asked - bar.n)
                if (short := to_ask - counts.asked) > 0:
                    labeler.ask(self._queries(counts.made, min(short, _QUERIES_AT_ONCE)))
                labeler.work(stop)
                if short <= 0 and counts.answered >= due:
                    break
                if short <= 0:
                    labeler.wait(counts, lambda now: due - now.answered, stop)

    def _start(self) -> None:
        self.write_config()  # Labels are about to be kept, and --resume must find them.
        self._labeler.open(self.out)
        self._policy = Writer(self.trainer._sampler, self.ranks)
        self._reference = Writer(Sampler(self.trainer._reference, self.tokenizer), self.ranks)
        self._samples: _fitting.Samples | None = None
        self._started = True
        self.say(f"Collecting labels from {self._labeler.name}.")

    def _queries(self, first: int, count: int) -> list[Query]:
        settings, ids = self.settings, range(first, first + count)
        prompts = list(
            itertools.islice(shuffled(self.prompts, f"{settings.seed} queries", first), count)
        )

        def drawn(what: str, id: int, share: float) -> bool:
            return random.Random(f"{settings.seed} {what} {id}").random() < share

        # Before the first step the policy is the reference, and there is nothing to validate.
        share = settings.validation_share if self.trainer.step else 0
        others = [2 * drawn("validation", id, share) for id in ids]
        resample = settings.cut_off != "score" if settings.resample is None else settings.resample

        def sampled(writer: Writer, name: str, counts: list[int]) -> list[list[str]]:
            repeated = [prompt for prompt, n in zip(prompts, counts, strict=True) for _ in range(n)]
            texts = iter(writer.texts(repeated, f"{name} {first}", resample))
            return [list(itertools.islice(texts, n)) for n in counts]

        new = sampled(self._policy, "policy", [4 - n for n in others])
        old = sampled(self._reference, "reference", others)
        wanted = [_REPEATS if drawn("repeat", id, settings.repeat_share) else 1 for id in ids]
        return list(
            map(shuffled_query, ids, prompts, new, old, wanted, itertools.repeat(settings.seed))
        )

    def _retrain(self, round: int, stop: Stop) -> None:
        settings, ranks, fitting = self.settings, self.ranks, self.settings.fitting()
        labels = ranks.on_main(lambda: [answer.label() for answer in self._labeler.store.answers()])
        data = _fitting.Data.of(labels, fitting.held_out, settings.seed)
        self._samples = self._samples or _fitting.starting_samples(
            self._reference, self.prompts, fitting.normalization_samples
        )
        with ranks.together():
            reward = RewardModel.untrained(self.model_name, settings, ranks.device, round)
        if (summary := _fitting.fit(reward, data, self._samples, fitting, ranks, stop)) is None:
            return
        self._reward, self._summary = reward, summary | {"round": round, "step": self.trainer.step}

        def save() -> None:
            with replacing(self.out / REWARD) as new:
                _models.export(reward.model, reward.tokenizer, new / MODEL)
                (new / SUMMARY).write_text(json.dumps(self._summary, indent=2) + "\n", "utf-8")

        ranks.on_main(save)
        self.say(_fitting.described(summary))

    def _metrics(self) -> dict[str, float]:
        answers = self._labeler.store.answers()
        outcomes = _statistics.wins(answers)
        agreement, repeated = _statistics.agreement(answers)
        metrics = {
            **{f"labels_{kind}": sum(a.kind == kind for a in answers) for kind in KINDS},
            "labels_due": self._schedule.due(self.trainer.step),
            "reward_round": self._summary["round"],
            "reward_accuracy": self._summary.get("accuracy"),
            "validation_queries": len(outcomes),
            "win_rate": _statistics.interval(outcomes[-_RUNNING:])[0] if outcomes else None,
            "repeated_queries": repeated,
            "agreement": agreement,
        }
        return {name: value for name, value in metrics.items() if value is not None}

    def work(self) -> int:
        if signal := super().work():
            return signal
        metrics = self.ranks.on_main(self._metrics)
        by = ", ".join(f"{n} {kind}" for kind in KINDS if (n := metrics[f"labels_{kind}"]))
        self.say(f"\nLabels by kind of labeler: {by}.")
        if "win_rate" in metrics:
            last = min(metrics["validation_queries"], _RUNNING)
            self.say(
                f"The policy won {metrics['win_rate']:.0%} of the last {last} validation queries."
            )
        if "agreement" in metrics:
            self.say(
                "Agreement on {repeated_queries} repeated queries: {agreement:.0%}.".format(
                    **metrics
                )
            )
        return 0


def run_of(settings: Tuning) -> Run[Any]:
    if settings.labeler:
        return OnlineRun(settings)
    # Or a forgotten --labeler would quietly train on the default reward.
    usual = _options.built(Tuning, {"preset": settings.preset})
    for name in sorted(Tuning.__dataclass_fields__.keys() - Training.__dataclass_fields__.keys()):
        if getattr(settings, name) != getattr(usual, name):
            raise ValueError(f"{name} needs --labeler")
    return FixedRun(Training._among(dataclasses.asdict(settings)))
