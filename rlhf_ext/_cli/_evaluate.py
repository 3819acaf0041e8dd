"""`rlhf-ext evaluate`: compares one model with another."""

import dataclasses
import functools
import itertools
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlhf_ext import _data, _lm, _runs
from rlhf_ext._cli._common import check_readable, models_in, run_command
from rlhf_ext._cli._train_settings import TrainSettings
from rlhf_ext._data import PromptLike, text_of
from rlhf_ext._errors import UserValueError, require
from rlhf_ext._runs import MODEL, Ranks
from rlhf_ext._settings import (
    MOST_ROWS,
    SUMMARY_PRESETS,
    CommandSettings,
    PromptSource,
    RewardSource,
    SamplingSettings,
    add_flags,
    group,
    read_toml,
    reward_weights_setting,
    setting,
    settings_in,
    task_of,
)
from rlhf_ext.feedback import _evaluation, _labelers, _labels, _reward

_SIDES = ("model", "against")
_SAMPLES = "samples.jsonl"


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateSettings(CommandSettings):
    """The comparison."""

    command = "evaluate"

    against: str | None = setting(
        None,
        "the model to compare with, which is also the KL's reference (default: as for --model)",
        holds="source",
        metavar="M",
    )
    from_run: str | None = setting(
        None,
        "take both models, the task, the labeler and the held-out prompts from this run of `train`",
        holds="source",
        metavar="RUN",
    )
    held_out_only: bool | None = setting(
        None,
        "use only the prompts that `train` holds out (default: unless --prompts is given)",
    )
    queries: int = setting(
        256,
        "the number of comparisons, each of two responses from each model",
        ge=1,
        le=MOST_ROWS,
    )
    answers: int = setting(
        1,
        "the number of different people who answer each query",
        ge=1,
        le=MOST_ROWS,
        may_change=True,
    )
    frontier_prompts: int = setting(
        16,
        "the number of prompts from which the best possible score for each KL is estimated. 0 "
        "leaves that out",
        ge=0,
    )
    frontier_samples: int = setting(
        64,
        "the number of the other model's responses to each of those prompts",
        ge=2,
        le=MOST_ROWS,
    )
    summaries: bool = setting(False, "report ROUGE, the lead-3 baseline and copying")
    completion_column: str | None = setting(
        None, "the column that holds the true summaries, if it has an unusual name"
    )
    source: PromptSource = group()
    reward: RewardSource = group()
    reward_weights: tuple[float, ...] = reward_weights_setting()
    labeling: _labelers.LabelerSettings = group()
    sampling: SamplingSettings = group()

    @classmethod
    def preset_values(cls, name: str) -> Mapping[str, Any]:
        instructions = _labelers.PRESET_INSTRUCTIONS[name]
        return task_of(name) | {"summaries": name in SUMMARY_PRESETS, "instructions": instructions}


def evaluate(settings: EvaluateSettings, ranks: Ranks) -> int:
    """Samples from both models and compares them. Returns the signal that stopped it, or 0."""
    sampling, labeling = settings.sampling, settings.labeling
    names = str(settings.run.model), settings.against or _lm.default_model()
    reward_name = " + ".join(settings.reward.reward) or _lm.SENTIMENT
    with ranks.together():
        read_prompts = _lm.prompt_reader(settings.source, settings.run.preset)
        true_summaries = _true_summaries(settings)

    with _runs.claimed(settings, ranks, [_labels.STORE_FILE, _SAMPLES]) as run:
        if run.is_finished():
            return 0
        ranks.on_main(lambda: _labelers.check_store(run))
        with ranks.together():
            pair = _evaluation.ModelPair(names, sampling, ranks)
            chat, reward, judge = pair.text.chat, None, None
            # The default reward and labeler judge sentiment, which says nothing of a summary.
            if settings.reward.reward or not settings.summaries:
                loaded = _reward.named_reward(settings.reward, ranks.device, sampling, chat)
                reward = _lm.Rewards(loaded, settings.reward_weights)
            all_prompts = list(read_prompts(pair.text.tokenizer))
            run.check_same("prompts", all_prompts, settings.source.prompts)
            used = [settings.completion_column or "", *_data.COMPLETIONS] * bool(true_summaries)
            if reward:
                all_prompts = reward.prepared(all_prompts, used)
            else:
                _data.warn_of_unused(all_prompts, used)
            pair.check(usable := _usable_prompts(settings, all_prompts, ranks))
            # A query has two samples of each model. No text is summarised in two queries.
            count = min(settings.queries, len(usable)) if settings.summaries else settings.queries
            prompts = list(itertools.islice(_data.shuffled(usable, sampling.seed), count))

            if settings.reward.reward and not labeling.labeler:
                named = dataclasses.replace(labeling, labeler=reward_name)
                judge = _labelers.Judge(named, sampling, chat, ranks.device, reward)
            elif labeling.labeler or not settings.summaries:
                judge = _labelers.Judge(labeling, sampling, chat, ranks.device)
            for scorer in (reward, judge.scorer if judge else None):
                check_readable(scorer, prompts, sampling)
            run.check_same_weights(
                **dict(zip(_SIDES, pair.models, strict=True)),
                **models_in(reward),
                labeler=judge and judge.model,
            )

        twice = [prompt for prompt in prompts for _ in range(2)]
        ranks.say(f"Sampling {len(twice)} responses of each model.")
        sampled = [pair.sample(side, twice, "evaluation") for side in range(2)]
        texts = [[one.text for one in some] for some in sampled]
        scores = [pair.scores(reward, twice, some) for some in sampled] if reward else []

        sources, sources_twice = list(map(text_of, prompts)), list(map(text_of, twice))
        summary: dict[str, Any] = {"prompts": len(set(sources)), "samples": len(twice)}
        if reward:
            summary["reward"] = reward_name
        for at, side in enumerate(_SIDES):
            measures = pair.measures(sampled[at], scores[at] if scores else None)
            summary[side] = {"name": names[at], **measures}
            if settings.summaries:
                summary[side] |= _evaluation.summary_measures(
                    sources_twice, texts[at], true_summaries
                )
        if settings.summaries:
            lead = _evaluation.lead_3(sources, pair.text, sampling)
            summary["lead_3"] = _evaluation.summary_measures(sources, lead, true_summaries)
        if reward and pair.share_tokens and settings.frontier_prompts:
            few = _data.distinct(prompts)[: settings.frontier_prompts]
            if frontier := _evaluation.frontier(pair, reward, few, settings.frontier_samples):
                summary["frontier"] = frontier

        run.write_config()
        rows = (
            dict(zip(("prompt", *_SIDES), r, strict=True))
            for r in zip(sources_twice, *texts, strict=True)
        )
        run.write(_SAMPLES, "".join(json.dumps(row) + "\n" for row in rows))
        if judge:
            labeler = _labelers.Labeler(judge, run, count, sampling, chat)
            shown = pair.resampled(twice, sampled) if labeling.resample else sampled
            queries = pair.queries(twice, shown)
            if labeler.counts().made == 0:
                labeler.ask(queries)
            if judge.scorer:  # It scores the samples themselves: the store has only their text.
                if judge.scorer is not reward or labeling.resample:
                    scores = [pair.scores(judge.scorer, twice, some) for some in shown]
                scored = pair.scored(queries, shown, scores)
                labeler.record({one.query: one.pick() for one in scored})
                labeler.announce("done")
                summary["win_rate"] = _evaluation.win_rate_by_scores(scored, judge.name, judge.kind)
            else:
                if signal := _finish_queries(labeler, pair, usable, count, settings):
                    return signal
                labeler.announce("done")  # From here on, no label is taken back.
                summary["win_rate"] = _evaluation.win_rate(labeler.answers(), judge.name)
        run.write_summary(summary)
    ranks.say(_evaluation.printed(summary))
    return 0


def _finish_queries(
    labeler: _labelers.Labeler,
    pair: _evaluation.ModelPair,
    prompts: list[PromptLike],
    count: int,
    settings: EvaluateSettings,
) -> int:
    """Gets `count` queries answered, with new ones for any that were skipped. Returns a signal."""
    while not (signal := labeler.finish_all(settings.answers)):
        counts = labeler.counts()
        end = counts.made + count - counts.answered
        end = min(end, len(prompts)) if settings.summaries else end
        if end <= counts.made:
            break
        order = _data.shuffled(prompts, settings.sampling.seed, counts.made)
        twice = [prompt for prompt in itertools.islice(order, end - counts.made) for _ in range(2)]
        sampled = [pair.sample(side, twice, f"from query {counts.made}") for side in range(2)]
        if settings.labeling.resample:
            sampled = pair.resampled(twice, sampled, counts.made)
        labeler.ask(pair.queries(twice, sampled, counts.made))
    return signal


def _with_run(given: dict[str, Any]) -> dict[str, Any]:
    """Fills in settings from the run that `from_run` names. Those that the user gave win."""
    if not given.get("from_run"):
        return given
    run = Path(given["from_run"])
    saved = _runs.saved_settings(TrainSettings, run)
    if saved.get("tool") or saved.get("environment"):
        raise UserValueError(
            f"the run in {run} has tools or an environment, and evaluate compares single replies: "
            "resume that run with --eval-prompts instead"
        )
    shared = [*settings_in(SamplingSettings), *settings_in(RewardSource)]
    shared += [] if "prompts" in given else settings_in(PromptSource)
    shared += ["preset", "labeler", "labeler_label", "instructions"]
    shared += [] if "reward" in given else ["reward_weights"]
    taken = {name: saved[name] for name in shared if name in saved}
    if _labels.version_of(run / _labels.STORE_FILE):  # `label` may have changed them.
        told = _labels.Store(run, upgrade=False).facts().get("instructions")
        taken |= {"instructions": told} if told else {}
    models = {"model": str(run / MODEL), "against": saved["model"]}
    if (labeler := saved.get("labeler", "mock")) != "mock" and "reward" not in given:
        # The labeler's own scores if it has any, and else what was learned from it.
        if labeler == "people" or _runs.names_function(labeler):
            taken["reward"] = str(run.resolve() / _labelers.REWARD)
        else:
            taken |= {"reward": labeler, "reward_label": saved.get("labeler_label")}
    return taken | models | {"held_out_only": "prompts" not in given} | given


def _true_summaries(settings: EvaluateSettings) -> dict[str, str]:
    """Each prompt's true summary. Empty if none are wanted, or the file has none."""
    source = settings.source
    if not settings.summaries:
        return {}
    if source.prompts is None:
        raise UserValueError("summaries need --prompts: the texts to summarise")
    if not _data.is_table(path := Path(source.prompts)):
        return {}
    reader = _data.RowReader(source.prompt_column)
    pairs = _data.read_completions(
        path, reader, settings.completion_column, required=False, learn_all=True
    )
    if pairs:
        require("feedback", "rouge_score")
    return {prompt.text: summary.text for prompt, summary in pairs}


def _usable_prompts(
    settings: EvaluateSettings, prompts: list[PromptLike], ranks: Ranks
) -> list[PromptLike]:
    """All the prompts, or only those that training holds out."""
    only = settings.held_out_only
    if not (settings.source.prompts is None if only is None else only):
        return prompts
    if not (held_out := _hold_out(settings, prompts).split(prompts)[1]):
        ranks.say("None of the prompts is held out: using all, which may have been trained on.")
    return held_out or prompts


def _hold_out(settings: EvaluateSettings, prompts: list[PromptLike]) -> _data.HoldOut:
    """The rule of the run of `train` that made the model, if that is known, or else the default."""
    folder = Path(settings.from_run or str(settings.run.model))
    folder = folder.parent if folder.name == MODEL and not settings.from_run else folder
    if (facts := _runs.saved_facts(folder)).get("command") != TrainSettings.command:
        return _data.HoldOut(_data.HELD_OUT)
    stored, source = read_toml(folder / _runs.CONFIG), settings.source.prompts
    rule = _runs.hold_out_of(facts, stored.get("held_out", _data.HELD_OUT), stored["seed"])
    is_same = facts.get("prompts_sha256") == _runs.digest_of(prompts)
    if is_same or not isinstance(rule, _data.SeededSplit):
        return rule
    is_its_own = settings.from_run and source and source == stored.get("prompts")
    if is_its_own and _runs.may_read_differently(stored, Path(str(source)), prompts):
        warnings.warn(
            f"The prompts read differently than when an earlier release began the run in {folder}, "
            "so it may have trained on some that count as held out here.",
            stacklevel=1,
        )
        return rule
    if settings.from_run:
        raise UserValueError(
            f"the prompts are not those that the run in {folder} began with, so which it held out "
            "is not known: restore them, or give other --prompts without --held-out-only"
        )
    return _data.HoldOut(_data.HELD_OUT)


add_arguments = functools.partial(add_flags, kind=EvaluateSettings)
run = functools.partial(run_command, EvaluateSettings, evaluate, completed=_with_run)
