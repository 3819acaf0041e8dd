"""`rlhf-ext evaluate`: one model against another."""

import dataclasses
import importlib.util
import itertools
import json
import statistics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf_ext.feedback import _statistics, _store, _summaries
from rlhf_ext.feedback._completions import read_completions
from rlhf_ext.feedback._labelers import Labeler, shuffled_query
from rlhf_ext.feedback._online import REWARD
from rlhf_ext.feedback._reward_model import as_trained
from rlhf_ext.feedback._settings import Evaluation, Tuning
from rlhf_ext.feedback._verdict import printed
from rlhf_ext.feedback._writer import Writer, Written
from rlhf_ext.train import _models, _tables
from rlhf_ext.train._classifier import SENTIMENT
from rlhf_ext.train._config import Sampling
from rlhf_ext.train._folder import MODEL, SUMMARY
from rlhf_ext.train._job import Job, saved_settings
from rlhf_ext.train._policy import Policy
from rlhf_ext.train._prompts import hold_out, shuffled
from rlhf_ext.train._rewards import names_function, scores_of
from rlhf_ext.train._sampling import Sampler
from rlhf_ext.train._settings import PromptSource, Scoring
from rlhf_ext.train._signals import stop_requests
from rlhf_ext.train._sources import prompts_of, reward_of

_SIDES = ("model", "against")
_SAMPLES = "samples.jsonl"
_OWN_SAMPLES = 8  # Of the model, for each prompt of the frontier.
_BETAS = (8, 4, 2, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16)  # In standard deviations of the score.


def with_run(given: dict[str, Any]) -> dict[str, Any]:
    """What the user gave, over what `from_run` stands for."""
    if not given.get("from_run"):
        return given
    run = Path(given["from_run"])
    saved = saved_settings(Tuning, run)
    shared = [
        f.name for kind in (Sampling, PromptSource, Scoring) for f in dataclasses.fields(kind)
    ]
    if "prompts" in given:
        shared = [name for name in shared if name not in PromptSource.__dataclass_fields__]
    taken = {
        name: saved[name]
        for name in (*shared, "preset", "labeler", "labeler_label")
        if name in saved
    }
    models = {"model": str(run / MODEL), "against": saved["model"]}
    if (labeler := saved.get("labeler", "mock")) != "mock" and "reward" not in given:
        # The labeler's own scores if it has any, and else what was learned from it.
        if labeler == "people" or names_function(labeler):
            taken["reward"] = str(run.resolve() / REWARD)
        else:
            taken |= {"reward": labeler, "reward_label": saved.get("labeler_label")}
    return taken | models | {"held_out_only": "prompts" not in given} | given


class EvaluationRun(Job[Evaluation]):
    files = (_store.FILE, _SAMPLES)

    def work(self) -> int:
        settings, ranks = self.settings, self.ranks
        with ranks.together():
            source = prompts_of(settings, settings.preset)
            references = self._references()
        self.claim()
        if self.is_finished():
            return 0
        with ranks.together():
            self._load()
            self.check_same("prompts", listed := source(self._samplers[0].text.tokenizer))
        if settings.held_out_only or (settings.held_out_only is None and settings.prompts is None):
            run = saved_settings(Tuning, Path(settings.from_run)) if settings.from_run else {}
            if not (held_out := hold_out(listed, run.get("seed", settings.seed))[1]):
                self.say("The prompts are too few for any to be held out: using all of them.")
            listed = held_out or listed
        self._samplers[0].text.check(listed)

        # A query has two samples of each model. No text is summarised in two queries.
        count = min(settings.queries, len(listed)) if settings.summaries else settings.queries
        prompts = list(itertools.islice(shuffled(listed, settings.seed), count))
        twice = [prompt for prompt in prompts for _ in range(2)]
        self.say(f"Sampling {len(twice)} responses of each model.")
        written = [self._write(side, twice, "evaluation") for side in range(2)]
        summary: dict[str, Any] = {"prompts": len(set(prompts)), "samples": len(twice)}
        if self._reward:
            summary["reward"] = settings.reward or SENTIMENT
        for side, name, some in zip(_SIDES, self._names, written, strict=True):
            summary[side] = {"name": name, **self._measured(twice, some, references)}
        if settings.summaries:
            lead = _summaries.lead_3(prompts, self._samplers[0].text, settings)
            summary["lead_3"] = self._as_summaries(prompts, lead, references)
        if self._reward and self._comparable and settings.frontier_prompts:
            summary["frontier"] = self._frontier(
                list(dict.fromkeys(prompts))[: settings.frontier_prompts]
            )

        self.write_config()
        rows = zip(twice, *([one.text for one in some] for some in written), strict=True)
        self.write(
            _SAMPLES,
            "".join(
                json.dumps(dict(zip(("prompt", *_SIDES), row, strict=True))) + "\n" for row in rows
            ),
        )
        if self._labeler:
            if signal := self._ask(self._labeler, twice, written):
                return signal
            summary["win_rate"] = self._win_rate(self._labeler)
        self.write(SUMMARY, json.dumps(summary, indent=2) + "\n")
        self.say(printed(summary))
        return 0

    def _references(self) -> dict[str, str]:
        settings = self.settings
        if not settings.summaries:
            return {}
        if settings.prompts is None:
            raise ValueError("summaries need --prompts: the texts to summarise")
        if not _tables.is_table(path := Path(settings.prompts)):
            return {}
        pairs = read_completions(path, settings.prompt_column, settings.completion_column, False)
        if pairs and importlib.util.find_spec("rouge_score") is None:
            raise ValueError(
                "ROUGE needs rouge-score: in the checkout, run pip install '.[feedback]'"
            )
        return dict(pairs)

    def _load(self) -> None:
        settings, ranks = self.settings, self.ranks
        self._names = self.model_name, settings.against or _models.default_model(ranks.device)
        loaded = [self.load_model(name) for name in self._names]
        self._samplers = [
            Sampler(Policy(model, settings), tokenizer) for model, tokenizer in loaded
        ]
        self._writers = [Writer(sampler, ranks) for sampler in self._samplers]
        # A KL needs both to read the same tokens.
        self._comparable = loaded[0][1].get_vocab() == loaded[1][1].get_vocab()
        chat = self._samplers[0].text.chat
        # Sentiment is no measure of a summary.
        self._reward = None
        if settings.reward or not settings.summaries:
            self._reward = as_trained(
                reward_of(settings.reward, settings.reward_label, ranks.device, settings, chat)
            )
        self._labeler = None
        if settings.labeler or not settings.summaries:
            labeling = dataclasses.replace(settings, labeler=settings.labeler or "mock")
            self._labeler = Labeler(labeling, settings, chat, ranks)

    def _write(self, side: int, prompts: list[str], key: str) -> list[Written]:
        reference = self._samplers[1].policy if side == 0 and self._comparable else None
        return self._writers[side].write(prompts, f"{key} {side}", reference)

    def _scores(self, prompts: list[str], written: list[Written]) -> Tensor:
        assert self._reward is not None
        own, scores = self.ranks.share(range(len(prompts))), []
        with self.ranks.together():
            if own:
                scores = scores_of(
                    self._reward, [prompts[i] for i in own], [written[i].text for i in own]
                ).tolist()
        return torch.tensor(self.ranks.joined(scores), dtype=torch.float64)

    def _measured(
        self, prompts: list[str], written: list[Written], references: dict[str, str]
    ) -> dict[str, Any]:
        measures: dict[str, Any] = {"cut_off": statistics.fmean(one.cut_off for one in written)}
        if self._comparable:
            measures["kl"] = statistics.fmean(one.kl for one in written)
        if self._reward:
            measures["score"] = self._scores(prompts, written).mean().item()
        if self.settings.summaries:
            measures |= self._as_summaries(prompts, [one.text for one in written], references)
        return measures

    @staticmethod
    def _as_summaries(
        prompts: list[str], texts: list[str], references: dict[str, str]
    ) -> dict[str, Any]:
        rouge = _summaries.rouge(texts, [references[p] for p in prompts]) if references else {}
        return {**rouge, "copied": _summaries.copying(texts, prompts)}

    def _frontier(self, prompts: list[str]) -> dict[str, Any]:
        """The model is measured again on these few prompts, since scores differ much by prompt."""
        samples = self.settings.frontier_samples
        many, few = ([p for p in prompts for _ in range(n)] for n in (samples, _OWN_SAMPLES))
        self.say(f"Sampling {len(many) + len(few)} more for the frontier.")
        scores = self._scores(many, self._write(1, many, "frontier")).view(len(prompts), samples)
        own = self._write(0, few, "frontier")
        kl, spread = statistics.fmean(one.kl for one in own), scores.std().item() or 1
        points = [(beta * spread, *_statistics.tilted(scores, beta * spread)) for beta in _BETAS]
        reach = _statistics.reach(samples)
        return {
            "prompts": len(prompts),
            "samples": samples,
            "reach": reach,
            "points": [
                dict(zip(("beta", "kl", "score"), p, strict=True)) for p in points if p[1] <= reach
            ],
            "model": {"kl": kl, "score": self._scores(few, own).mean().item()},
            "best_score_at_its_kl": _statistics.best_score_at(scores, kl),
        }

    def _ask(self, labeler: Labeler, twice: list[str], written: list[list[Written]]) -> int:
        settings = self.settings
        labeler.open(self.out)
        if labeler.counts().made == 0:
            new, old = (
                writer.mended(twice, some, f"evaluation {side}", bool(settings.resample))
                for side, (writer, some) in enumerate(zip(self._writers, written, strict=True))
            )
            parts = ((twice[i], new[i : i + 2], old[i : i + 2]) for i in range(0, len(twice), 2))
            labeler.ask(
                [shuffled_query(i, *part, 1, settings.seed) for i, part in enumerate(parts)]
            )
        self.ranks.on_main(lambda: labeler.store.want(settings.answers))
        if labeler.kind == "person" and settings.answers > 1:
            self.say(
                f"This takes {settings.answers} people. With fewer, resume with lower --answers."
            )
        with stop_requests(self.ranks) as stop:
            labeler.work(stop)
            while not stop() and (counts := labeler.counts()).waiting:
                labeler.wait(counts, lambda now: now.waiting, stop)
            return stop()

    def _win_rate(self, labeler: Labeler) -> dict[str, Any]:
        answers = self.ranks.on_main(labeler.store.answers)
        outcomes = _statistics.wins(answers)
        figures = _statistics.interval(outcomes) if outcomes else (None, None, None)
        return {
            **dict(zip(("rate", "low", "high"), figures, strict=True)),
            "queries": len(outcomes),
            "labeler": labeler.name,
            "kinds": sorted({answer.kind for answer in answers}),
            "agreement": _statistics.agreement(answers)[0],
        }
