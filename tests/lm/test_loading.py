"""Loading fails if a stored weight finds no place, unless that weight is rightly left."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BertConfig, BertForPreTraining

from rlhf_ext._lm import Classifier, load_causal_lm, load_with_one_output
from rlhf_ext._settings import ComputeSettings
from tests.train import toys

CPU = torch.device("cpu")


def as_classifier(name, device):
    return Classifier.named(name, device, ComputeSettings(), None, False)


def store(path, *names):
    save_file(load_file(path) | {name: torch.ones(2, 16) for name in names}, path, {"format": "pt"})


def with_layers(folder, count):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": count}))


@pytest.mark.parametrize("load", [load_causal_lm, load_with_one_output])
@pytest.mark.parametrize(
    ("layers", "cause"), [(1, "has no place for .*layers.1"), (3, "no weights for .*layers.2")]
)
def test_a_layer_too_many_or_too_few(tmp_path, load, layers, cause):
    toys.save(tmp_path, toys.of_family("llama", num_hidden_layers=2))
    with_layers(tmp_path, layers)
    with pytest.raises(ValueError, match=cause):
        load(str(tmp_path), CPU)


def test_a_classifier_with_more_to_its_head(tmp_path):
    toys.save(tmp_path, toys.classifier(["score"]))
    store(tmp_path / "model.safetensors", "lm_head.weight")
    as_classifier(str(tmp_path), CPU)
    store(tmp_path / "model.safetensors", "gate.weight")
    with pytest.raises(ValueError, match="no place for 1 of its weights, such as gate"):
        as_classifier(str(tmp_path), CPU)


def test_a_classifier_is_not_a_language_model(tmp_path):
    toys.save(tmp_path, toys.classifier(["score"]))  # Its embeddings could serve as a head.
    with pytest.raises(ValueError, match=r"no place for .*score\.weight"):
        load_causal_lm(str(tmp_path), CPU)


def test_old_constants_and_a_critic_are_left(tmp_path):
    toys.save(tmp_path, model := toys.model())
    names = "transformer.h.0.attn.masked_bias", "transformer.h.0.attn.bias", "v_head.summary.weight"
    store(tmp_path / "model.safetensors", *names)
    assert torch.equal(load_causal_lm(str(tmp_path), CPU)[0].lm_head.weight, model.lm_head.weight)


def test_the_heads_of_pretraining_are_left_under_a_new_one(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    toys.save(tmp_path, BertForPreTraining(BertConfig(vocab_size=16, num_hidden_layers=1, **sizes)))
    assert load_with_one_output(str(tmp_path), CPU)[0].classifier.out_features == 1


@pytest.mark.parametrize("load", [load_causal_lm, load_with_one_output])
def test_an_adapter_with_a_weight_too_many_or_too_few(tmp_path, load):
    peft = pytest.importorskip("peft")
    model, _ = load_causal_lm(toys.save(tmp_path / "base", toys.of_family("llama")), CPU)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    peft.get_peft_model(model, config).save_pretrained(adapter := tmp_path / "adapter")
    weights = load_file(path := adapter / "adapter_model.safetensors")
    weights = {name: weight.clone() for name, weight in weights.items() if "q_proj" in name}

    store(path, "base_model.model.model.layers.7.self_attn.q_proj.lora_A.weight")
    with pytest.raises(ValueError, match=r"no place for 1 of its weights, such as .*layers\.7"):
        load(str(adapter), CPU)
    save_file(weights, path)
    with pytest.raises(ValueError, match=r"no weights for .*v_proj"):
        load(str(adapter), CPU)
