"""Responses from elsewhere, rollouts as data, and the examples that use them."""

import math
import types
from dataclasses import replace

import pytest
import torch

from examples import dapo, top_p
from rlhf_ext.train import PPOConfig, PPOTrainer, Rollout
from tests.batches import assert_within
from tests.hf.watching import trusted
from tests.lm.templates import tokenizer_of
from tests.train import toys
from tests.train.toys import CAT, EOS, GOOD, PROMPTS, A

GRPO = {"advantage": "grpo", "samples_per_prompt": 4}
METHODS = [{}, {"critic": "paper"}, GRPO]
pytestmark = pytest.mark.filterwarnings("ignore:The critic is far off")


def fresh(reward=toys.goodness, generate=None, device="cpu", **settings):
    """Always the same trainer, with a critic and a KL that are not 0."""
    torch.manual_seed(0)
    usual = {"max_response_tokens": 5, "stop_strings": (".",), "temperature": 2.0, "epochs": 1}
    model, config = toys.model(0.2).to(device), PPOConfig(**usual | settings)
    trainer = PPOTrainer(model, toys.tokenizer(), reward, config, generate=generate)
    with torch.no_grad():
        for weight in trainer._models.adam.weights.values():
            weight += 0.05 * torch.randn(weight.shape).to(device)
    return trainer


def gradient(trainer, rollout):
    found, adam = {}, trainer._models.adam

    def note(*_):
        found.update(
            {name: w.grad.clone() for name, w in adam.weights.items() if w.grad is not None}
        )

    adam._inner.register_step_pre_hook(note)
    return trainer.update(rollout), found


def assert_same(found, wanted):
    assert found[0] == pytest.approx(wanted[0], rel=1e-5, abs=1e-5)
    torch.testing.assert_close(found[1], wanted[1], rtol=1e-5, atol=1e-6)


def replayed(rollout, shift=None):
    rows = zip(rollout.tokens, rollout.mask, rollout.logprobs, rollout.stops, strict=True)
    return [
        {"tokens": ids[mask].tolist(), "truncated": stop == "length"}
        | ({} if shift is None else {"logprobs": logprobs[mask] + shift})
        for ids, mask, logprobs, stop in rows
    ]


@pytest.mark.parametrize("shift", [None, 0])
@pytest.mark.parametrize("settings", METHODS, ids=str)
def test_our_own_responses_through_generate_give_the_same_update(device, settings, shift):
    own = (trainer := fresh(device=device, **settings)).rollout(PROMPTS * 3)
    other = fresh(generate=lambda _: replayed(own, shift), device=device, **settings)
    again, cut_off = other.rollout(PROMPTS * 3), own._truncated
    assert 0 < cut_off.sum() < len(cut_off)
    assert (again.responses, again.stops) == (own.responses, own.stops)
    assert_within(again.final_values[cut_off].cpu(), own.final_values[cut_off].cpu(), 1e-5)
    assert_within(again.returns.cpu(), own.returns.cpu(), 1e-5)
    assert_same(gradient(other, again), gradient(trainer, own))


@pytest.mark.parametrize(("shift", "weight"), [(-0.2, math.exp(0.2)), (-3.0, 2)])
def test_the_samplers_logprobs_weight_the_loss(shift, weight):
    own = (trainer := fresh(beta=0, **GRPO)).rollout(PROMPTS)
    other = fresh(generate=lambda _: replayed(own, shift), beta=0, **GRPO)
    (metrics, found), (_, plain) = gradient(other, other.rollout(PROMPTS)), gradient(trainer, own)
    torch.testing.assert_close(found, {name: weight * x for name, x in plain.items()})
    assert metrics["sampler_gap"] == pytest.approx(-shift, abs=1e-5)


def test_a_tools_tokens_are_read_but_not_trained_and_pass_the_advantage_on():
    response = {"tokens": [A, CAT, CAT, GOOD, EOS], "mask": [1, 0, 0, 1, 1], "truncated": False}
    trainer = fresh(generate=lambda _: [response], critic="paper", beta=0, gamma=0.5, lam=1.0)
    rollout, model = trainer.rollout(["cat"]), trainer._models.policy.model
    assert rollout.responses == [" a cat cat good"]
    assert_within(rollout.returns, [[0.25, 0, 0, 0.5, 1]], 1e-6)
    logits = model(torch.tensor([[CAT, *response["tokens"][:-1]]])).logits[0] / 2
    own = logits.log_softmax(-1)[range(5), response["tokens"]].detach() * rollout.mask[0]
    assert_within(rollout.logprobs[0], own, 1e-5)
    states = []
    model.transformer.ln_f.register_forward_hook(
        trusted(lambda _, __, y: states.append(y) or y.retain_grad())
    )
    trainer.update(rollout)
    assert states[0].grad[0].any(-1).tolist() == [True, False, False, True, True]


GOOD_ROW = {"tokens": [A, EOS], "truncated": False}


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (None, "must return a list of 2 mappings, got 1"),
        ([A, EOS], "row 1: expected tokens, truncated"),
        (GOOD_ROW | {"log_probs": [0, 0]}, "row 1: expected .* got tokens, truncated, log_probs"),
        (GOOD_ROW | {"tokens": []}, "row 1: tokens must be a list of one or more"),
        (GOOD_ROW | {"tokens": [A, 8]}, "row 1: tokens must be from 0 to 7, got 8"),
        (GOOD_ROW | {"tokens": [A] * 48}, "row 1: its 48 tokens and the prompt pass the 48"),
        (GOOD_ROW | {"truncated": "length"}, "row 1: truncated must be true or false"),
        (GOOD_ROW | {"mask": [1]}, "row 1: mask must have 2 entries"),
        (GOOD_ROW | {"logprobs": [-1, math.nan]}, "row 1: logprobs must be finite"),
    ],
)
def test_a_wrong_return_is_named_and_the_last_step_can_be_saved(tmp_path, second, words):
    returns = iter([[GOOD_ROW] * 2, [GOOD_ROW, second][: 1 + (second is not None)]])

    def engine(prompts):
        return next(returns)

    trainer = fresh(generate=engine, batch_size=2)
    with pytest.raises(ValueError, match=rf"generate \(engine\),? {words}"):
        list(trainer.train(PROMPTS))
    trainer.save(tmp_path / "state")
    (resumed := fresh(batch_size=2)).load(tmp_path / "state")
    assert resumed.step == 1


@pytest.mark.parametrize("settings", METHODS, ids=str)
def test_select_and_cat_leave_the_update_as_it_was(device, settings):
    whole = (trainer := fresh(device=device, **settings)).rollout(PROMPTS * 2)
    odd = torch.arange(len(whole.stops)) % 2 == 1
    parts = [whole.select(odd), whole.select([]), whole.select((~odd).nonzero()[:, 0].tolist())]
    assert parts[0].responses == whole.responses[1::2]
    joined = gradient(fresh(device=device, **settings), Rollout.cat(parts))
    assert_same(joined, gradient(trainer, whole))


def test_rollouts_of_different_lengths_and_steps_join():
    trainer = fresh(**GRPO)
    old = trainer.rollout(["cat"])
    trainer.update(old)
    trainer._sampler.replies.generator.policy.config = replace(
        trainer.config, max_response_tokens=1
    )
    joined = Rollout.cat([old, trainer.rollout(["the bad dog"])])
    assert joined.mask[4:].sum(1).tolist() == [1] * 4
    assert len(set(joined._groups.tolist())) == 2
    assert trainer.update(joined)["approx_kl"] > 0  # Of the rows from before the last update.


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("settings", METHODS, ids=str)
def test_new_scores_train_as_if_the_reward_had_given_them(settings, in_place):
    other = fresh(lambda responses: list(map(len, responses)), **settings)
    wanted = other.rollout(PROMPTS * 2)
    rollout = (trainer := fresh(**settings)).rollout(PROMPTS * 2)
    rollout = replace(
        rollout, scores=rollout.scores.copy_(wanted.scores) if in_place else wanted.scores
    )
    assert_same(gradient(trainer, rollout), gradient(other, wanted))


@pytest.mark.parametrize("settings", METHODS, ids=str)
def test_masked_responses_train_as_if_they_were_not_there(settings):
    rollout = fresh(**settings).rollout(PROMPTS * 2)
    half = torch.arange(len(rollout.stops)) % 2 == 0
    masked = gradient(fresh(**settings), replace(rollout, mask=rollout.mask & half[:, None]))
    torch.testing.assert_close(masked[1], gradient(fresh(**settings), rollout.select(half))[1])


def test_new_advantages_are_used():
    rollout = fresh(beta=0, **GRPO).rollout(PROMPTS)
    edited = replace(rollout, advantages=-2 * rollout.advantages, scores=0 * rollout.scores)
    found, plain = (gradient(fresh(beta=0, **GRPO), x)[1] for x in (edited, rollout))
    torch.testing.assert_close(found, {name: -2 * x for name, x in plain.items()})


def test_an_edit_to_some_rows_does_not_undo_another():
    trainer = fresh(**GRPO)
    first, second = trainer.rollout(PROMPTS), trainer.rollout(PROMPTS)
    edited = [
        replace(first, scores=(-first.scores).tolist()),
        replace(second, advantages=2 * second.advantages),
    ]
    with pytest.raises(ValueError, match="advantages were changed in some rows only"):
        trainer.update(Rollout.cat(edited))
    with pytest.raises(ValueError, match="this run has no critic"):
        trainer.update(replace(first, values=first.values + 1))
    unjudged = (trainer := fresh(lambda responses: [None] * 2 + [1] * 2)).rollout(["cat"] * 4)
    unjudged.scores.nan_to_num_()
    unjudged.mask[3] = False
    assert trainer._with_edits(unjudged).mask.any(-1).tolist() == [True, True, True, False]


@pytest.mark.parametrize("critic", ["ridge", "paper"])
def test_new_values_are_used_as_they_are(critic):
    rollout = (trainer := fresh(critic=critic, lam=1.0)).rollout(PROMPTS)
    change = torch.randn_like(rollout.values) * rollout.mask
    edited = trainer._with_edits(replace(rollout, values=rollout.values + change))
    torch.testing.assert_close(edited.advantages, rollout.advantages - change)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("tokens", lambda x: x + 1, "cannot be changed"),
        ("responses", lambda x: x[::-1], "cannot be changed"),
        ("mask", torch.ones_like, "may leave tokens out, but not add any"),
        ("scores", lambda x: x[1:], "must keep the shape"),
        ("advantages", lambda x: x / 0, "must be finite"),
    ],
)
def test_an_edit_that_cannot_be_heeded_is_refused(name, change, words):
    rollout = (trainer := fresh()).rollout(PROMPTS * 2)
    with pytest.raises(ValueError, match=f"a rollout's {name} {words}"):
        trainer.update(replace(rollout, **{name: change(getattr(rollout, name))}))
    with pytest.raises(ValueError, match="rows must be indices or a mask"):
        rollout.select([True])


def test_dapo_trains_on_no_tied_group():
    settings = {"steps": 12, "batch_size": 16, "max_response_tokens": 1, "learning_rate": 0.005}
    trainer = fresh(stop_strings=(), **settings | dapo.SETTINGS | GRPO)
    toys.seed_all(0)
    rows = list(dapo.train(trainer, PROMPTS))
    assert {row["tied_groups"] for row in rows} == {0}
    assert rows[-1]["score"] > rows[0]["score"] + 0.2


def test_top_p_learns_from_responses_that_the_policy_would_not_draw_so():
    model, config = (
        toys.model(0.2),
        PPOConfig(steps=15, learning_rate=0.01, beta=0.05, max_response_tokens=4),
    )
    generate = top_p.top_p_sampler(model, EOS, config, 0.8)
    rows = list(
        PPOTrainer(model, toys.tokenizer(), toys.goodness, config, generate=generate).train(PROMPTS)
    )
    assert 0.05 < rows[0]["sampler_gap"] < -math.log(0.8)
    assert rows[-1]["score"] > rows[0]["score"] + 2


def test_what_the_policy_did_not_write_gets_no_gradient():
    tokenizer, model = tokenizer_of(""), toys.of_family("llama", vocab_size=300)
    response = {"tokens": tokenizer("[6*7= 42] 42.")["input_ids"], "truncated": False}
    response["mask"] = [1] * 5 + [0] * 4 + [1] * 4
    config = PPOConfig(epochs=1)
    trainer = PPOTrainer(model, tokenizer, toys.goodness, config, generate=lambda _: [response])
    rollout = trainer.rollout(["6 times 7 is"])
    assert tokenizer.decode(rollout.tokens[~rollout.mask]) == " 42]"
    # One response has no advantage over another, so every position is given its own.
    advantages, states = torch.arange(rollout.mask.numel()).view_as(rollout.mask) ** 2, []
    model.model.norm.register_forward_hook(
        trusted(lambda _, __, y: states.append(y) or y.retain_grad())
    )
    trainer.update(replace(rollout, advantages=advantages))
    predicts_a_trained_token = states[0].grad[0].any(-1)[-rollout.mask.numel() :]
    assert predicts_a_trained_token.tolist() == rollout.mask[0].tolist()


def test_a_reference_that_would_run_the_policy_is_refused():
    forward = (model := toys.model()).forward
    model.forward = types.MethodType(lambda _, *args, **kwargs: forward(*args, **kwargs), model)
    with pytest.raises(ValueError, match="a copy of it runs the original"):
        PPOTrainer(model, toys.tokenizer(), toys.goodness).rollout(PROMPTS)
