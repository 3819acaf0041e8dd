"""`rlhf-ext train`: a whole PPO run, from loading the models to saving the result."""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlhf_ext import _data, _lm, _runs
from rlhf_ext._cli._common import (
    check_readable,
    models_in,
    printable,
    run_command,
    say_example,
)
from rlhf_ext._cli._train_outputs import Outputs, seed_all
from rlhf_ext._cli._train_samples import Measures
from rlhf_ext._cli._train_settings import TrainSettings
from rlhf_ext._data import PromptLike
from rlhf_ext._errors import UserValueError
from rlhf_ext._runs import CHECKPOINT, MODEL, Ranks, Run, Stop
from rlhf_ext._settings import (
    add_flags,
    flattened,
)
from rlhf_ext.feedback import _online, _reward
from rlhf_ext.train import Agent, PPOConfig, PPOTrainer

_SHOWN = (("score", "score"), ("kl", "KL"), ("divergence", "divergence"))  # By the progress bar.


def train(settings: TrainSettings, ranks: Ranks) -> int:
    """Runs or resumes PPO training. Returns the signal that stopped it, or 0."""
    config, name, labeling = settings.ppo, str(settings.run.model), settings.online.labeling
    partners = settings.partners
    # Everything that can be refused quickly comes before the slow imports and downloads.
    with ranks.together():
        _check_no_forgotten_labeler(settings)
        _runs.check_trackers_installed(settings.log_with)
        read_prompts = _lm.prompt_reader(settings.source, settings.run.preset)
        for function in filter(_runs.names_function, settings.reward.reward):
            _runs.import_function(function)
        tools = list(map(_runs.import_callable, partners.tool))
        factory = _runs.import_callable(partners.environment) if partners.environment else None
        agent = Agent(tools, factory)
        eval_prompts = _data.read_eval_prompts(config.eval_prompts, settings.source.prompt_column)

    with _runs.claimed(settings, ranks, _online.FILES if labeling.labeler else ()) as run:
        saved_step = ranks.on_main(lambda: _saved_step(run.out, config))
        with ranks.together():
            ranks.say(f"Training {name} on {ranks.device.type}.")
            seed_all(config, 0, ranks)
            model, tokenizer = _lm.load_causal_lm(name, ranks.device)
            if partners.response_template:
                tokenizer.response_template = partners.response_template
            teacher = (
                _lm.load_causal_lm(partners.teacher, ranks.device)[0] if partners.teacher else None
            )
            all_prompts = read_prompts(tokenizer)
            run.check_same("prompts", all_prompts, settings.source.prompts)
            chat, online = _lm.uses_chat(tokenizer, config), None
            if labeling.labeler:
                online = _online.OnlineReward(run, settings.online, config, chat)
            reward: Any = online
            # The default reward is for a run that names nothing else to learn from or to act on.
            if not online and (settings.reward.reward or not (agent or partners.teacher)):
                reward = _reward.named_reward(settings.reward, ranks.device, config, chat)
            rewards = agent.rewards(reward, config.reward_weights)
            columns = rewards.columns(all_prompts) | agent.columns(all_prompts)
            all_prompts = agent.prepared(all_prompts, rewards)
            unseen = agent.prepared(eval_prompts, rewards) if eval_prompts else []
            hold_out = _runs.hold_out_of(run.facts, settings.held_out, config.seed)
            prompts, held_out = _split(run, hold_out, all_prompts, unseen)
            check_readable(online.judge.scorer if online else rewards, all_prompts + unseen, config)
            run.check_same_weights(model=model, teacher=teacher, **models_in(rewards))
        if unseen:  # For the report. They may change.
            run.facts["eval_prompts_sha256"] = _runs.digest_of(unseen)
        if columns:
            run.check_same("columns", columns.items())

        # `Outputs` evaluates, on prompts that were read with the command's own settings.
        own = replace(config, eval_prompts=None, eval_every=None)
        if online:  # Its queries also have responses of the starting model.
            own = replace(own, measure_kl=True)
        trainer = PPOTrainer(
            model, tokenizer, reward, own, tools=tools, environment_factory=factory, teacher=teacher
        )
        text = _lm.TextCodec(model, tokenizer, config)
        text.check(list(map(agent.for_model, held_out + unseen)))
        # The model, and the checkpoint with Adam's two moments while a newer one is written.
        copies = 1 + 3 * (1 + (config.steps > settings.save_every))
        ranks.on_main(lambda: _lm.check_can_save(model, tokenizer, run.out, copies))
        first, _ = text.encode(agent.for_model(all_prompts[0]))
        say_example(ranks, tokenizer, "The first prompt", ("prompt", first))
        ranks.say(_stopping_rule(config, text, bool(agent), bool(rewards.count)))
        if saved_step:
            trainer.load(run.out / CHECKPOINT)
            ranks.say(f"Resuming after step {trainer.step}.")
        elif settings.run.resume:
            ranks.say(f"{run.out} has no checkpoint: starting from the beginning.")

        batches = trainer.batches(prompts)
        outputs = Outputs(
            run,
            trainer,
            model,
            tokenizer,
            prompts,
            held_out,
            settings.eval_episodes,
            online,
            unseen,
            Measures(score=bool(rewards.count), divergence=teacher is not None),
        )
        with _runs.stop_requests(ranks) as stop:
            labels = online and _online.LabelCollector(
                online, trainer, model, tokenizer, prompts, hold_out
            )

            def prepare() -> dict[str, float]:
                """Collects the labels that the next step needs. Returns their metrics."""
                return labels.catch_up(stop) if labels else {}

            prepare()
            if not stop():
                outputs.begin()
                _take_steps(settings, run, trainer, batches, prepare, outputs, stop)
            if signal := stop():
                return signal
        outputs.finish()
        if labels:
            ranks.say(labels.finish())
    return 0


def _split(
    run: Run, hold_out: _data.HoldOut, prompts: list[PromptLike], unseen: list[PromptLike]
) -> tuple[list[PromptLike], list[PromptLike]]:
    """Returns the prompts to train on, which are none of `unseen`, and those held out."""
    training, held_out = hold_out.split(prompts)
    if isinstance(hold_out, _data.SeededSplit):  # Its batches and labels depend on this very list.
        if len(_data.without(training, unseen)) < len(training):
            warnings.warn("This run trains on some of --eval-prompts.", stacklevel=1)
        return training, held_out
    training = _data.left_for_training(training, unseen)
    digest = _runs.digest_of(training)
    if run.facts.setdefault("training_prompts_sha256", digest) != digest:
        raise UserValueError(
            f"--eval-prompts must leave the same prompts for training as when the run in {run.out} "
            "began: one that it has trained on cannot be evaluated on"
        )
    run.ranks.say(f"Prompts: {len(training)} to train on, and {len(held_out)} held out.")
    return training, held_out


def _stopping_rule(config: PPOConfig, text: _lm.TextCodec, has_turns: bool, is_paid: bool) -> str:
    """Tells the user where responses will stop, and what one that is cut off is paid."""
    ends = [text.shown([token]) for token in sorted(text.eos) if config.stop_at_eos]
    if config.stop_at_eos and text.template and text.template.stop_string:
        ends.append(repr(text.template.stop_string))
    if config.stop_strings:
        start = f" (from token {config.stop_from} on)" * bool(config.stop_from)
        ends.append(f"{' or '.join(map(repr, config.stop_strings))}{start}")
    paid = {"bootstrap": "the critic's value", "score": "its score", "penalty": config.penalty}
    ending, limit = " or at ".join(ends) or "nothing", f"{config.max_response_tokens} tokens"
    rule = f"A response ends at {ending}. After {limit} it is cut off"
    if has_turns:
        limit += f" or {config.max_turns} replies"
        rule = f"A reply ends at {ending}. After {limit} an episode is cut off"
    return printable(f"{rule}, and paid {paid[str(config.cut_off)]}." if is_paid else f"{rule}.")


def _check_no_forgotten_labeler(settings: TrainSettings) -> None:
    """Refuses settings for labels with no labeler, which would train on the default reward."""
    if settings.online.labeling.labeler:
        return
    usual = flattened(TrainSettings.of({"preset": settings.run.preset}).online)
    for name, value in sorted(flattened(settings.online).items()):
        if value != usual[name]:
            raise UserValueError(f"{name} needs --labeler")


def _saved_step(out: Path, config: PPOConfig) -> int:
    """The step of the folder's checkpoint, or 0 if there is none. Refuses a damaged folder."""
    step = _runs.checkpoint_step(out / CHECKPOINT) if (out / CHECKPOINT).exists() else 0
    if not step and (out / MODEL).exists():
        raise UserValueError(f"{out} has a trained model but no {CHECKPOINT} to resume from")
    if step > config.steps:
        raise UserValueError(f"steps must be at least the {step} taken, got {config.steps}")
    if step:
        _runs.read_samples(out / _runs.BEFORE)
        _runs.read_metrics(out)
    return step


def _take_steps(
    settings: TrainSettings,
    run: Run,
    trainer: PPOTrainer,
    batches: Iterator[Sequence[PromptLike]],
    prepare: Callable[[], dict[str, float]],
    outputs: Outputs,
    stop: Stop,
) -> None:
    """Trains until the last step, a signal or an error, and then saves the last whole step."""
    from tqdm import tqdm

    config, ranks = settings.ppo, run.ranks
    with _runs.metrics_log(run, settings.log_with, trainer.step) as log:
        logged_step, latest = trainer.step, None
        try:
            with tqdm(
                initial=trainer.step, total=config.steps, unit="step", disable=not ranks.is_main
            ) as bar:
                for batch in batches:
                    label_metrics = prepare()
                    if stop():
                        break
                    start = time.perf_counter()
                    seed_all(config, trainer.step + 1, ranks)
                    rollout = trainer.rollout(batch)
                    if stop():  # Skip the update: after a signal, a launcher does not wait long.
                        break
                    metrics = trainer.update(rollout) | label_metrics
                    metrics["seconds"] = round(time.perf_counter() - start, 3)
                    try:
                        metrics |= (
                            outputs.evaluation() if config.evaluates_after(trainer.step) else {}
                        )
                    finally:  # The step is whole, even if a reward fails in the evaluation.
                        log(metrics)
                        logged_step, latest = trainer.step, rollout

                    shown = (f"{name} {metrics[key]:.2f}" for key, name in _SHOWN if key in metrics)
                    bar.set_postfix_str(_data.unsigned_zeros(", ".join(shown)), refresh=False)
                    bar.update()
                    if trainer.step % settings.save_every == 0:
                        outputs.save(latest)
        except BaseException as error:
            # Save the last step if it is intact. A failure to save must not hide `error`.
            if ranks.all_raised(error) and trainer.can_save and trainer.step == logged_step:
                with contextlib.suppress(OSError):
                    outputs.save(latest, with_model=True)
            raise
        outputs.save(latest, with_model=True)


add_arguments = functools.partial(add_flags, kind=TrainSettings)
run = functools.partial(run_command, TrainSettings, train)
