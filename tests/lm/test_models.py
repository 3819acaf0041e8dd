"""Models as people have them: each trains, or is refused with the cause."""

import json

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BartConfig,
    BartForConditionalGeneration,
)

from rlhf_ext._lm import Classifier
from rlhf_ext._settings import ComputeSettings
from tests.batches import assert_within
from tests.train import toys
from tests.train.toys import EOS, PROMPTS, trainer_of

CPU = torch.device("cpu")


def test_a_model_that_is_not_causal_is_refused(train, capsys):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 8}
    bart = BartForConditionalGeneration(BartConfig(**sizes))
    with pytest.raises(ValueError, match="is an encoder-decoder"):
        trainer_of(bart)
    assert train(f"--model={toys.save('bart', bart)}") == 1
    assert "bart must be a causal language model" in capsys.readouterr().err
    with pytest.raises(ValueError, match="BertLMHeadModel sees the tokens that follow"):
        trainer_of(toys.of_family("bert"))


def test_a_mixture_of_experts_that_returns_its_routing():
    model = toys.of_family("mixtral", num_local_experts=2, output_router_logits=True)
    trainer = trainer_of(model, steps=2, batch_size=4, cut_off="score", learning_rate=0.01)
    first, second = trainer.train(PROMPTS)
    assert abs(first["kl"]) < 1e-4 < abs(second["kl"])
    assert model.config.output_router_logits


def test_a_batch_that_crosses_longropes_switch_is_refused():
    factors = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "rope_theta": 100.0}
    options = {"original_max_position_embeddings": 8, "max_position_embeddings": 64}
    model = toys.of_family("phi3", rope_parameters={"rope_type": "longrope", **factors}, **options)
    short = trainer_of(model, max_response_tokens=3).rollout(PROMPTS)
    assert short.kl.abs().max() < 1e-4
    with pytest.raises(ValueError, match=r"prompt 2 .* the 8 positions before LongRoPE's switch"):
        trainer_of(model, max_response_tokens=5).train(PROMPTS)


def test_a_model_that_counts_positions_in_its_own_way():
    model = toys.of_family("roberta", is_decoder=True, pad_token_id=1)
    (metrics,) = trainer_of(model, steps=1, batch_size=4, max_response_tokens=5).train(PROMPTS)
    assert metrics["sampler_gap"] < 1e-5


def test_a_compiled_forward_is_refused():
    model = toys.model()
    model.forward = torch.compile(model.forward)
    with pytest.raises(ValueError, match=r"was replaced, as by torch\.compile"):
        trainer_of(model)


def test_a_generation_config_that_transformers_would_not_save(train, tmp_path):
    given = tmp_path / "toy" / "generation_config.json"
    given.write_text(json.dumps({"eos_token_id": EOS, "temperature": 0.5, "num_beams": 1}))
    assert train() == 0
    assert AutoModelForCausalLM.from_pretrained("run/model").generation_config.temperature == 0.5


def test_a_classifier_with_no_head_in_its_checkpoint_is_refused(train, capsys):
    assert train("--reward=toy") == 1
    assert "GPT2LMHeadModel with no weights for score.weight" in capsys.readouterr().err


def test_a_reward_model_with_no_pad_token_is_read_at_its_last_token(tmp_path):
    config = AutoConfig.for_model(**toys.of_family("llama").config.to_dict())
    config.num_labels = 1
    model, tokenizer = AutoModelForSequenceClassification.from_config(config), toys.tokenizer()
    tokenizer.pad_token = None
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} <eos> {% endfor %}"
    reward = Classifier(model.eval(), tokenizer, ComputeSettings(), chat=True)
    alone = [torch.tensor([reward.encode(prompt, "good")]) for prompt in PROMPTS]
    assert {ids[0, -1].item() for ids in alone} == {EOS}
    wanted = [model(ids).logits.item() for ids in alone]
    assert_within(reward(PROMPTS, ["good"] * 4), wanted, 1e-5)
