import copy
import math

import pytest
import torch

from rlhf_ext import hf
from rlhf_ext.hf.sampling._runner import Runner
from rlhf_ext.train._estimators._gae import PaperGAE
from tests.batches import assert_is, assert_within
from tests.train import toys
from tests.train.toys import (
    BAD,
    CAT,
    DOG,
    EOS,
    GOOD,
    PROMPTS,
    STOP,
    THE,
    A,
    script_samples,
    trainer_of,
)


def critic_by_position(monkeypatch, trainer, values):
    """Makes the critic give values[p] at position p while sampling, and never be fitted."""
    models, usual = trainer._models, Runner._run
    models.estimator = PaperGAE(trainer.config, trainer._ranks, models.critic)

    def with_positions(run, layout, at):
        prediction = usual(run, layout, at)
        positions = layout.inputs.get("position_ids", torch.zeros_like(layout.inputs["input_ids"]))
        return prediction._replace(hidden=0 * prediction.hidden + positions.flatten()[at, None])

    def answer(_, args, output):
        return torch.tensor(values)[args[0][:, 0].long()] if output.dim() == 1 else output

    monkeypatch.setattr(Runner, "_run", with_positions)
    models.critic.register_forward_hook(answer)


def test_padding_that_is_eos_and_the_reasons_for_stopping(monkeypatch):
    rows = [[A, EOS, EOS, EOS], [A, A, STOP, A], [A, A, A, A], [A, A, A, EOS], [STOP, EOS, A, A]]
    script_samples(monkeypatch, rows)
    rollout = trainer_of(max_response_tokens=4, stop_strings=(".",)).rollout(["the"] * 5)
    assert rollout.mask.int().tolist() == [
        [1, 1, 0, 0],
        [1, 1, 1, 0],
        [1] * 4,
        [1] * 4,
        [1, 0, 0, 0],
    ]
    assert rollout.stops == ["eos", "stop_token", "length", "eos", "stop_token"]
    assert [text.replace(" ", "") for text in rollout.responses] == ["a", "aa.", "aaaa", "aaa", "."]


def test_every_eos_of_the_generation_config_ends_a_response(monkeypatch):
    model = toys.model()
    model.generation_config.eos_token_id = [CAT, DOG]
    script_samples(monkeypatch, [[CAT], [DOG], [EOS]])
    assert trainer_of(model).rollout(["the"] * 3).stops == ["eos"] * 3


def test_the_papers_stop_rule(monkeypatch):
    script_samples(monkeypatch, [[STOP, EOS, STOP, A], [A, STOP, A, EOS], [A, A, A, STOP]])
    settings = {"stop_strings": (".",), "stop_from": 2, "stop_at_eos": False, "lam": 1.0}
    trainer = trainer_of(
        reward=lambda *_: [5, 5, 5], max_response_tokens=4, cut_off="penalty", **settings
    )
    rollout = trainer.rollout(["the"] * 3)
    assert rollout.mask.sum(-1).tolist() == [3, 4, 4]
    assert rollout.stops == ["stop_token", "length", "stop_token"]
    assert_is(rollout.returns[:, 0], [5, -1, 5])


def test_the_user_is_told_when_the_model_ends_with_an_eos_that_does_not_count(monkeypatch):
    script_samples(monkeypatch, [[EOS, A]])
    with pytest.warns(UserWarning, match="go on after EOS"):
        trainer_of(max_response_tokens=2, stop_at_eos=False).rollout(["the"])


def test_the_metrics_of_a_step(monkeypatch):
    script_samples(monkeypatch, [[A, EOS], [A, A], [STOP, A]])
    settings = {"max_response_tokens": 2, "stop_strings": (".",), "max_prompt_tokens": 2}
    trainer = trainer_of(reward=lambda *_: [1, 2, 6], cut_off="score", lam=1.0, **settings)
    critic_by_position(monkeypatch, trainer, [0.0, 1.0, 2.0, 3.0])
    rollout = trainer.rollout(["the cat", "the bad cat", "a dog"])
    metrics = trainer.update(rollout)
    # The returns are 1, 1, 2, 2, 6 and the values 1, 2, 1, 2, 1.
    assert metrics["explained_variance"] == pytest.approx(1 - 4.4 / 3.44, abs=1e-5)
    assert metrics["entropy"] == pytest.approx(-rollout.logprobs.sum().item() / 5)
    assert (metrics["score"], metrics["response_tokens"]) == (3, 5 / 3)
    for share in ("stopped_eos", "stopped_token", "cut_off", "prompts_cut"):
        assert metrics[share] == 1 / 3


@pytest.mark.slow
def test_an_entropy_bonus_flattens_the_policy():
    model, found = toys.model(0.5), []
    for weight in (0, 1):
        settings = {"learning_rate": 0.02, "beta": 0, "target_kl": None, "entropy_weight": weight}
        trainer = trainer_of(copy.deepcopy(model), lambda p, _: [0] * len(p), **settings)
        found.append([metrics["entropy"] for metrics in trainer.train(PROMPTS)][-1])
    assert found[0] < 0.8 * math.log(len(toys.WORDS))
    assert found[1] > 0.95 * math.log(len(toys.WORDS))


def test_a_value_comes_from_the_position_before_its_token(monkeypatch):
    script_samples(monkeypatch, [[A, EOS]])
    trainer = trainer_of(reward=lambda *_: [1.0], lam=1.0)
    critic_by_position(monkeypatch, trainer, [0.1, 0.2, 0.3, 0.4])
    rollout = trainer.rollout(["the the"])
    assert_is(rollout.advantages, [[0.8, 0.7]])
    policy, ids = trainer._models.policy, torch.tensor([[THE, THE, A]])
    states = policy.model.base_model(ids).last_hidden_state
    assert_is(policy.forward(rollout._episodes).hidden, states[:, 1:].tolist())


@pytest.mark.parametrize(
    ("cut_off", "outcome"), [("bootstrap", 0.4), ("score", 5), ("penalty", -1)]
)
def test_the_three_treatments_of_a_cut_off_response(monkeypatch, cut_off, outcome):
    script_samples(monkeypatch, [[A, A], [A, EOS]])
    trainer = trainer_of(reward=lambda *_: [5, 2], max_response_tokens=2, lam=1.0, cut_off=cut_off)
    critic_by_position(monkeypatch, trainer, [0.1, 0.2, 0.3, 0.4])
    rollout = trainer.rollout(["the the"] * 2)
    assert_is(rollout.returns, [[outcome, outcome], [2, 2]])
    assert_is(rollout.scores, [5, 2])


@pytest.mark.parametrize("cut_off", ["bootstrap", "penalty"])
@pytest.mark.parametrize(("size", "steps", "taken"), [(32, 9, 0), (8, 9, 3), (1, 2, 1)])
def test_a_run_in_which_nothing_is_paid_stops(cut_off, size, steps, taken):
    trainer = trainer_of(cut_off=cut_off, stop_at_eos=False, batch_size=size, steps=steps)
    with pytest.raises(ValueError, match=r"ended within 20 tokens, .* none was paid its score"):
        list(trainer.train(PROMPTS))
    assert (trainer.step, trainer.can_save) == (taken, True)


def test_one_batch_with_nothing_paid_does_not_stop_a_run_that_was(monkeypatch):
    trainer = trainer_of(cut_off="bootstrap", max_response_tokens=1, steps=20)
    script_samples(monkeypatch, [[EOS]] * 32)
    next(steps := trainer.train(PROMPTS))
    script_samples(monkeypatch, [[A]] * 32)
    with pytest.raises(ValueError, match="none of the last 512 responses"):
        list(steps)


def test_left_padding_changes_nothing(monkeypatch):
    trainer = trainer_of(toys.model(spread=0.5), max_response_tokens=3, critic="paper")
    torch.nn.init.normal_(trainer._models.critic.weight)
    script_samples(monkeypatch, [[GOOD, BAD, GOOD]])
    alone = trainer.rollout(["cat"])
    script_samples(monkeypatch, [[GOOD, BAD, GOOD], [A, EOS, A]])
    padded = trainer.rollout(["cat", "the bad bad bad dog"])
    for field in ("logprobs", "values", "scores", "advantages", "kl"):
        assert_within(getattr(padded, field)[:1], getattr(alone, field), 1e-5)


def test_logprobs_are_the_models_own_at_the_temperature(monkeypatch):
    model = toys.model(spread=0.5).eval()
    script_samples(monkeypatch, [[GOOD, BAD, EOS]])
    rollout = trainer_of(model, temperature=0.7).rollout(["cat"])
    logits = model(torch.tensor([[CAT, GOOD, BAD]])).logits[0].double() / 0.7
    assert_within(rollout.logprobs[0], logits.log_softmax(-1)[[0, 1, 2], [GOOD, BAD, EOS]], 1e-5)
    assert_within(rollout.kl, [0], 1e-5)


@pytest.mark.parametrize(
    ("family", "options", "head"),
    [
        ("llama", {}, (1, None)),
        ("phi", {}, (1, None)),  # Its head has a bias.
        ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 8}, (1, 2)),
        ("granite", {"logits_scaling": 4.0}, (0.25, None)),
        ("cohere", {"logit_scale": 0.25}, (0.25, None)),
        ("cohere", {"logit_scale": -0.25}, None),  # The fused layer has no such option.
    ],
)
def test_whatever_the_head_does_the_logprobs_are_the_models_own(monkeypatch, family, options, head):
    model = toys.of_family(family, **options).eval()
    script_samples(monkeypatch, [[GOOD, BAD, EOS], [A, EOS, A]])
    trainer = trainer_of(model, temperature=0.7)
    path = hf.path_of_lm(model)
    assert ((path.scale, path.softcap) if path.logits.name == "FUSED" else None) == head
    rollout = trainer.rollout(["cat", "the bad dog"])
    recomputed = trainer._models.policy.forward(rollout._episodes)[0][0]
    logits = model(torch.tensor([[CAT, GOOD, BAD]])).logits[0] / 0.7
    expected = logits.log_softmax(-1)[[0, 1, 2], [GOOD, BAD, EOS]]
    assert_within(rollout.logprobs[0], expected.detach(), 1e-5)
    assert_within(recomputed, expected.detach(), 1e-5)
    weights = list(model.parameters())
    found, wanted = (torch.autograd.grad(x.sum(), weights) for x in (recomputed, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Padding changes")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("opt", {"ffn_dim": 16, "word_embed_proj_dim": 8}),  # A head narrower than the trunk.
        ("bloom", {}),  # No positions.
        ("mistral", {"sliding_window": 3}),
        ("moshi", {"ffn_dim": 16, "head_dim": 8, "sliding_window": 7}),  # Only in its cache.
        ("mixtral", {}),
        ("openai-gpt", {}),  # No cache.
        ("mamba", {}),
        ("rwkv", {"num_hidden_layers": 2}),  # No mask.
    ],
)
@pytest.mark.mostly_slow
def test_other_families_sample_as_they_would_each_row_alone(family, options):
    model = toys.of_family(family, **options)
    trainer = trainer_of(model, max_response_tokens=6, epochs=1, stop_at_eos=False, cut_off="score")
    rollout = trainer.rollout(PROMPTS)
    for prompt, tokens, found in zip(PROMPTS, rollout.tokens, rollout.logprobs, strict=True):
        ids = toys.tokenizer()(prompt)["input_ids"] + tokens.tolist()
        logits = model(torch.tensor([ids])).logits[0, -7:-1].detach()
        assert_within(found, logits.log_softmax(-1)[range(6), tokens], 1e-5)
    assert trainer.update(rollout)["approx_kl"] < 1e-10


def test_sampling_ignores_the_generation_config():
    model = toys.model(spread=0.3)
    for name, value in {"do_sample": True, "top_k": 1, "top_p": 0.1, "min_new_tokens": 5}.items():
        setattr(model.generation_config, name, value)
    trainer = trainer_of(model, temperature=0.7, epochs=1, max_response_tokens=4)
    rollout = trainer.rollout(["cat"] * 4000)
    expected = (model(torch.tensor([[CAT]])).logits[0, 0] / 0.7).softmax(-1).detach()
    shares = rollout.tokens[:, 0].bincount(minlength=len(expected)) / 4000
    assert_within(shares, expected, 4 * (expected / 4000).sqrt())
    model.train()
    metrics = trainer.update(rollout)
    assert metrics["approx_kl"] < 1e-10
    assert metrics["clip_fraction"] == 0


def test_the_kl_penalty_is_paid_per_token_against_the_starting_model():
    model = toys.model()
    start = copy.deepcopy(model).eval()
    trainer = trainer_of(
        model, learning_rate=0.02, beta=0.3, target_kl=None, lam=1.0, cut_off="score"
    )
    trainer.update(trainer.rollout(PROMPTS * 4))
    rollout = trainer.rollout(["cat"] * 8)
    tokens = torch.cat([torch.full((8, 1), CAT), rollout.tokens], -1)
    ref = start(tokens[:, :-1]).logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    kl = ((rollout.logprobs - ref) * rollout.mask).sum(-1)
    assert kl.abs().min() > 1e-3
    assert_within(rollout.kl, kl, 1e-4)
    assert_within(rollout.returns[:, 0], rollout.scores - 0.3 * kl, 1e-4)


def test_whitened_rewards_keep_their_mean(monkeypatch):
    script_samples(monkeypatch, [[EOS], [EOS]])
    rollout = trainer_of(reward=lambda *_: [0, 10], whiten_rewards=True).rollout(["a", "a"])
    assert_is(rollout.returns, [[4], [6]])


def test_it_learns(device):
    settings = {"steps": 30, "learning_rate": 0.01, "beta": 0.05, "max_response_tokens": 6}
    trainer = trainer_of(toys.model().to(device), cut_off="score", target_kl=3.0, **settings)
    history = list(trainer.train(PROMPTS))
    assert [metrics["step"] for metrics in history] == list(range(1, 31))
    assert abs(history[0]["score"]) < 1
    assert history[-1]["score"] > 4
    assert history[-1]["learning_rate"] == pytest.approx(0.01 / 30)
    # Beta falls while the KL is under its target, and rises once it is over.
    assert history[1]["beta"] == pytest.approx(0.05 * 0.98)
    assert history[-1]["beta"] == pytest.approx(history[-2]["beta"] * 1.02)
    assert trainer.rollout(PROMPTS).values[:, 0].mean() > 1
    with pytest.raises(RuntimeError, match="all 30 steps are taken"):
        trainer.update(trainer.rollout(PROMPTS))


def test_a_seed_repeats_a_run_also_when_it_is_paused():
    model = toys.model()
    first, again, other = (
        trainer_of(copy.deepcopy(model), steps=3, batch_size=6, seed=s) for s in (1, 1, 2)
    )
    history = list(first.train(PROMPTS))
    assert [next(again.train(PROMPTS)), *again.train(PROMPTS)] == history
    assert list(other.train(PROMPTS)) != history


def test_gradients_left_on_the_model_have_no_effect():
    clean = toys.model()
    stale = copy.deepcopy(clean)
    for weight in stale.parameters():
        weight.grad = torch.ones_like(weight)
    first, second = (list(trainer_of(model, steps=2).train(PROMPTS)) for model in (clean, stale))
    assert first == second


def test_an_enclosing_autocast_sees_the_new_weights():
    model, histories = toys.model(0.3), []
    for cache in (True, False):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=cache):
            trainer = trainer_of(copy.deepcopy(model), steps=3, learning_rate=0.01)
            histories.append(list(trainer.train(PROMPTS)))
    assert histories[0] == histories[1]


def test_a_datasets_column_gives_prompts():
    from datasets import Dataset

    model, column = toys.model(), Dataset.from_dict({"prompt": PROMPTS})["prompt"]
    found, wanted = (
        list(trainer_of(copy.deepcopy(model), steps=2).train(given)) for given in (column, PROMPTS)
    )
    assert found == wanted


def test_a_model_that_cannot_be_trained():
    with pytest.raises(TypeError, match="model must be a loaded causal LM, got str"):
        trainer_of("gpt2")
    with pytest.raises(ValueError, match="all are frozen"):
        trainer_of(toys.model().requires_grad_(False))


@pytest.mark.parametrize(
    ("scores", "error", "message"),
    [
        ([1.0], ValueError, r"one score per response, shape \[2\], got \[1\]"),
        ([1.0, math.nan], ValueError, "must be finite, got nan in row 1, for"),
        (None, TypeError, "must return numbers, got None"),
        (["1", "2"], TypeError, "must return numbers"),
    ],
)
def test_a_bad_reward(scores, error, message):
    with pytest.raises(error, match=message):
        trainer_of(reward=lambda *_: scores).rollout(["a", "the"])


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ("the cat", "sequence of strings"),
        ({"a"}, "got set"),
        ([{"title": "a"}], "cannot tell which of the columns"),
        (["a", 1], "or rows, got a int at index 1"),
        ([], "must not be empty"),
        (["a", ""], "prompt 1 has no"),
    ],
)
def test_bad_prompts_fail_before_the_first_step(prompts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trainer_of().train(prompts)


@pytest.mark.parametrize(
    "setting",
    [
        {"steps": 0},
        {"batch_size": 2.5},
        {"seed": -1},
        {"temperature": 0},
        {"lam": 2},
        {"cut_off": "drop"},
        {"penalty": math.inf},
        {"kl_horizon": 4},
        {"stop_strings": "."},
        {"stop_strings": None},
        {"whiten_rewards": "no"},
        {"stop_strings": ("",)},
        {"schedule": "cosine"},
        {"max_response_tokens": 48},
        {"micro_batch_size": 0},
        {"chat_template": True},
        {"stop_from": 20, "stop_strings": (".",)},
        {"adam": "sgd"},
        {"entropy_weight": -1},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(setting))} must"):
        trainer_of(**setting)
