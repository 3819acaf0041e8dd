"""The patch around TRL's trainers: sampling, groups, tied rows and reward models."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, GenerationMixin

from rlhf_ext import hf
from tests import launching
from tests.hf.watching import watching
from tests.integrations.trl_runs import (
    SCATTERED,
    assert_same_update,
    patched,
    tied_for_dogs,
    trained,
    trainer_of,
)
from tests.lm.templates import tokenizer_of
from tests.train import toys

# TRL logs the mean of each micro-batch's mean entropy, which another order changes.
UNORDERED = {"metrics": ["loss", "reward", "grad_norm"]}


@pytest.fixture
def run(tmp_path):
    """The arguments of a GRPO run, up to its settings."""
    return "GRPO", toys.save(tmp_path / "start", toys.of_family("llama")), tmp_path / "out"


@pytest.mark.parametrize("kind", ["grpo", "dr_grpo", "dapo", "cispo", "sapo", "vespo", "luspo"])
@pytest.mark.mostly_slow
def test_each_loss_gets_its_own_update_from_regrouped_rows(run, kind):
    settings = SCATTERED | UNORDERED | {"loss_type": kind, "num_iterations": 2}
    counts = assert_same_update(*run, tied_for_dogs, **settings)
    assert counts["groups_together"] == (1, [])
    assert counts["rows_without_gradient"][0] >= 2


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"loss_type": "bnpo"}, "bnpo"),
        ({"top_entropy_quantile": 0.5}, "top_entropy_quantile"),
        ({"entropy_coef": 0.1}, "entropy bonus"),
    ],
)
def test_a_loss_that_depends_on_the_micro_batches_keeps_trls_order_and_metrics(run, setting, words):
    counts = assert_same_update(*run, tied_for_dogs, **SCATTERED | setting)
    served, (reason,) = counts["groups_together"]
    assert not served
    assert words in reason
    assert bool(counts.get("rows_without_gradient", [0])[0]) == ("entropy_coef" not in setting)


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_accumulation_steps": 2, "steps_per_generation": 4},
        {"gradient_accumulation_steps": 4, "steps_per_generation": 6, "max_steps": 4},
        {"beta": 0.04},
    ],
)
@pytest.mark.mostly_slow
def test_every_optimiser_step_keeps_its_rows(run, settings):
    counts = assert_same_update(*run, tied_for_dogs, **SCATTERED | UNORDERED | settings)
    assert counts["groups_together"][0]


def test_rloo_is_regrouped(run):
    counts = assert_same_update("RLOO", *run[1:], tied_for_dogs, **SCATTERED | UNORDERED)
    assert counts["groups_together"] == (2, [])
    assert counts["rows_without_gradient"][0]


def test_a_micro_batch_has_one_prompt_and_a_tied_one_no_graph(run, monkeypatch):
    prompts, usual = [], trl.GRPOTrainer.compute_loss

    def noting(trainer, model, inputs, **options):
        prompts.append(len(inputs["prompt_ids"].unique(dim=0)))
        hf.explain(model)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.shape) or x, lambda x: x
        ):
            loss = usual(trainer, model, inputs, **options)
        longest.append((bool(inputs["advantages"].any()), max(s[1] for s in sizes if len(s) == 3)))
        sizes.clear()
        return loss

    sizes, longest = [], []
    monkeypatch.setattr(trl.GRPOTrainer, "compute_loss", noting)
    with patched(sampling=False):
        trained(*run, tied_for_dogs, **SCATTERED, gradient_checkpointing=False, max_steps=1)
    assert prompts == [1] * 4
    assert {tokens for has_advantage, tokens in longest if not has_advantage} == {2}


def test_a_subclass_with_its_own_loss_keeps_trls_order(run, monkeypatch):
    class Mine(trl.GRPOTrainer):
        def _compute_loss(self, model, inputs):
            return super()._compute_loss(model, inputs) * inputs["advantages"].std()

    monkeypatch.setattr(trl, "GRPOTrainer", Mine)
    counts = assert_same_update(*run, **SCATTERED)
    assert counts["groups_together"] == (0, ["Mine has its own _compute_loss"])


@pytest.mark.slow
def test_two_ranks(run):
    done = launching.launch("torchrun", "tests.integrations.trl_runs", Path(run[1]).parent)
    assert done.stdout.count(" of 2 agrees") == 2, done.stdout[-2000:] + done.stderr[-4000:]


def completions_of(trainer, rows):
    prompts = [[toys.THE, toys.CAT], [toys.DOG]] * (rows // 2)
    return trainer._generate_single_turn(prompts, None, 1)[0]


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 3}, {"top_p": 0.7}, {"min_p": 0.3, "temperature": 1.5}]
)
@pytest.mark.mostly_slow
def test_our_sampling_has_trls_distribution(run, settings):
    trainer = trainer_of(*run, max_completion_length=2, **settings)

    def shares():
        rows = completions_of(trainer, 8000)
        pairs = torch.tensor(
            [(at % 2) * 72 + row[0] * 9 + [*row, 8][1] for at, row in enumerate(rows)]
        )
        return pairs.bincount(minlength=144) / 4000

    theirs = shares()
    with patched() as counts:
        ours = shares()
    assert counts["generate"] == (1, [])
    # Five standard deviations of the difference between two counts.
    assert ((ours - theirs).abs() <= 5 * ((ours + theirs) / 4000).sqrt()).all()
    assert "generate" not in vars(trainer.model)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
@pytest.mark.mostly_slow
def test_greedy_sampling_gives_trls_tokens(run, method, lora):
    trainer = trainer_of(method, *run[1:], lora=lora, generation_kwargs={"do_sample": False})
    expected = completions_of(trainer, 4)
    with patched() as counts:
        assert completions_of(trainer, 4) == expected
    assert counts["generate"] == (1, [])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"repetition_penalty": 1.2}, "hf.sample has no repetition_penalty"),
        ({"generation_kwargs": {"min_new_tokens": 2}}, "hf.sample has no min_new_tokens"),
        ({"generation_kwargs": {"forced_eos_token_id": 0}}, "hf.sample has no forced_eos_token_id"),
        ({"max_completion_length": 2047}, "a row may pass the end of the model's context"),
    ],
)
def test_a_call_with_an_option_that_we_lack_stays_trls(run, settings, reason):
    trainer = trainer_of(*run, **settings)
    torch.manual_seed(0)
    expected = completions_of(trainer, 4)
    with patched() as counts:
        torch.manual_seed(0)
        assert completions_of(trainer, 4) == expected
    assert counts["generate"] == (0, [reason])


def test_an_option_in_the_models_own_generation_config_counts(run):
    trainer = trainer_of(*run)
    trainer.model.generation_config.no_repeat_ngram_size = 2
    with patched() as counts:
        completions_of(trainer, 2)
    assert counts["generate"] == (0, ["hf.sample has no no_repeat_ngram_size"])


def test_a_generate_of_the_users_is_kept(run):
    trainer = trainer_of(*run)
    trainer.model.generate = mine = lambda input_ids, **_: input_ids.repeat(1, 2)
    with patched() as counts:
        assert completions_of(trainer, 2)[0] == [toys.THE, toys.CAT]
    assert counts["generate"] == (0, ["the model has a generate of its own"])
    assert trainer.model.generate is mine


def test_a_run_with_trls_defaults_of_bfloat16_and_checkpointing(run):
    with patched() as counts:
        change, _ = trained(*run, lora=True, bf16=True, **SCATTERED)
    assert counts["generate"] == (2, [])
    assert counts["shared_prefixes"][1] == []
    assert 0 < max(x.abs().max() for x in change.values()) < 1


def test_the_distillation_trainer_samples_by_ours(run):
    given = {
        "teacher_model": toys.of_family("llama"),
        "train_dataset": Dataset.from_dict({"prompt": toys.PROMPTS}),
    }
    with patched() as counts:
        trained(
            "Distillation",
            *run[1:],
            arguments=given,
            max_completion_length=4,
            per_device_train_batch_size=4,
        )
    assert counts["generate"] == (2, [])


def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: the number.
    """
    return 2 * number


@pytest.fixture
def tool_run(tmp_path, monkeypatch):
    """A run whose model calls a tool in two rows of three, whichever sampler draws."""
    template = Path(trl.__file__).with_name("chat_templates").joinpath("qwen3.jinja").read_text()
    tokenizer = tokenizer_of(template)
    tokenizer.chat_template, tokenizer.eos_token = template, "<|im_end|>"
    tokenizer.pad_token = "</s>"
    call = '<tool_call>\n{"name": "double", "arguments": {"number": %d}}\n</tool_call>'

    def scripted(_, input_ids, *__, **___):
        prompts = tokenizer.batch_decode(input_ids)
        texts = [
            call % at if at % 3 and "<tool_response>" not in prompt else "x" * (1 + at)
            for at, prompt in enumerate(prompts)
        ]
        rows = tokenizer([x + "<|im_end|>" for x in texts], padding=True, padding_side="right")
        return torch.cat([input_ids, torch.tensor(rows["input_ids"])], 1)

    def sample(*given, **_):
        ids = scripted(*given)
        return SimpleNamespace(input_ids=ids, attention_mask=torch.ones_like(ids).bool())

    monkeypatch.setattr(GenerationMixin, "generate", scripted)
    monkeypatch.setattr(hf, "sample", sample)
    start = toys.save(tmp_path / "start", toys.of_family("llama", vocab_size=len(tokenizer)))
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": x}]} for x in ("Go", "Stop")])
    given = {"tools": [double], "processing_class": tokenizer, "train_dataset": rows}
    options = SCATTERED | {"gradient_accumulation_steps": 2, "max_completion_length": 200}
    options |= {"arguments": given, "metrics": ["loss", "tools/call_frequency"], "max_steps": 1}
    return (
        "GRPO",
        start,
        tmp_path,
        lambda completion_ids, **_: [*map(len, completion_ids)],
    ), options


def test_the_update_with_tools_is_trls(tool_run):
    counts = assert_same_update(*tool_run[0], **tool_run[1])
    assert counts["groups_together"] == (1, [])


def test_the_tool_loop_samples_by_ours(tool_run):
    with patched() as counts:
        _, metrics = trained(*tool_run[0], **tool_run[1])
    assert metrics["tools/call_frequency"] == 5 / 8
    assert counts["generate"] == (2, [])


def classifier(tmp_path, family):
    config = toys.of_family(family, num_labels=1, pad_token_id=toys.EOS).config
    return toys.save(tmp_path / family, AutoModelForSequenceClassification.from_config(config))


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_reward_model_shares_prefixes_if_it_is_causal(run, tmp_path, family):
    counts = assert_same_update(*run, classifier(tmp_path, family), metrics=["loss", "reward"])
    assert counts["reward_models"] == ((2, []) if family == "llama" else (0, ["it is not causal"]))


def test_the_reward_trainer_reads_a_pairs_prompt_once(tmp_path):
    given = "Reward", classifier(tmp_path, "llama"), tmp_path / "out"
    assert assert_same_update(*given)["reward_models"] == (2, [])
    trainer = trainer_of(*given, max_steps=1, gradient_checkpointing=False)
    with patched(), watching(trainer.model) as shapes:
        trainer.train()
    assert shapes[-1][0] == 1


def test_one_line_says_what_was_served_and_what_cost_a_gain(tmp_path, capsys):
    run = "GRPO", toys.save(tmp_path / "start"), tmp_path / "out"
    for settings in (
        SCATTERED,
        {
            "disable_dropout": False,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
        },
    ):
        with patched():
            trained(*run, **settings)
    fast, slow = (x for x in capsys.readouterr().err.splitlines() if "in the first step" in x)
    assert "first step: sampling, shared prefixes, groups kept together, the output layer" in fast
    assert "cost" not in fast
    assert "(set disable_dropout=True)" in slow
    assert "per_device_train_batch_size=2 splits each group of 4" in slow


def test_the_line_names_the_routers_loss(tmp_path, capsys):
    start = toys.save(tmp_path / "start", toys.of_family("mixtral", num_local_experts=2))
    with patched():
        trained("GRPO", start, tmp_path / "out", router_aux_loss_coef=0.01, max_steps=1)
    assert "(set router_aux_loss_coef=0)" in capsys.readouterr().err
