"""What is trained from a vision model's folder loads as that model did."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from rlhf_ext._cli import main
from rlhf_ext._lm import export, load_causal_lm, load_with_one_output
from rlhf_ext._runs import Ranks
from rlhf_ext.feedback import load_reward
from tests.batches import assert_within
from tests.feedback.helpers import preferences, write_rows
from tests.train import toys
from tests.train.toys import CAT, GOOD, PROMPTS, THE, trainer_of

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:.*adapter keys", "ignore:LoRA adapts")
CPU, TEXT = torch.device("cpu"), torch.tensor([[THE, CAT, GOOD]])
PROCESSOR = {"preprocessor_config.json": '{"size": 8}', "processor_config.json": '{"length": 4}'}

_TEXT = {
    "vocab_size": len(toys.WORDS),
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_QWEN_3_5 = {
    "rope_parameters": _ROPE | {"partial_rotary_factor": 1.0},
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_QWEN_VISION = {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "num_position_embeddings": 4}
_VIT = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
_PROJECTOR = dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 16)
# The options of the text part and of the vision part.
_KINDS = {
    "qwen3_5": (_QWEN_3_5, _QWEN_VISION),
    "qwen3_5_moe": (_QWEN_3_5 | _EXPERTS | {"shared_expert_intermediate_size": 8}, _QWEN_VISION),
    "qwen3_vl": ({"rope_parameters": _ROPE}, _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "gemma3": ({}, _VIT),
    "llama4": ({"intermediate_size_mlp": 16, "num_local_experts": 2}, _VIT | _PROJECTOR),
}


def saved_base(kind, folder="base", tied=False):
    text, vision = _KINDS[kind]
    tying = {"tie_word_embeddings": tied}
    parts = {"text_config": _TEXT | text | tying, "vision_config": _VISION | vision}
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **parts, **tying))
    toys.save(folder, model)
    for name, content in PROCESSOR.items():
        Path(folder, name).write_text(content)
    return str(folder)


def logits_of(model):
    # Qwen's tokenizer class adds a token to the toy's, for which peft adds a logit.
    return model.eval()(input_ids=TEXT).logits.detach()[..., : len(toys.WORDS)]


def whole(name):
    return AutoModelForImageTextToText.from_pretrained(name)


def assert_loads_as_base(folder, base):
    """Same class, the vision weights and the processor's files, but another text model."""
    model, found = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"]
    assert not found["unexpected_keys"]
    before = whole(base)
    assert model.config.architectures == before.config.architectures
    vision = {name: w for name, w in before.state_dict().items() if "vis" in name}
    assert vision
    assert all(torch.equal(model.state_dict()[name], w) for name, w in vision.items())
    assert {name: Path(folder, name).read_text() for name in PROCESSOR} == PROCESSOR
    assert not torch.allclose(logits_of(model), logits_of(before), atol=1e-2)
    assert_within(logits_of(load_causal_lm(str(folder), CPU)[0]), logits_of(model), 1e-4)


def sft(*flags):
    write_rows("d.jsonl", [{"prompt": "the " * n + "cat", "completion": "good"} for n in range(9)])
    return main(["sft", "--data=d.jsonl", "--learning-rate=0.01", "--out=run", *flags])


@pytest.mark.parametrize(("kind", "tied"), [*((kind, False) for kind in _KINDS), ("qwen3_5", True)])
@pytest.mark.mostly_slow
def test_sft_keeps_the_whole_model(train, kind, tied):
    assert sft(f"--model={saved_base(kind, tied=tied)}") == 0
    assert_loads_as_base("run/model", "base")


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3", "qwen3_vl"])
@pytest.mark.slow
def test_train_keeps_the_whole_model(train, kind):
    assert train(f"--model={saved_base(kind)}", "--steps=1", "--reward=tests.train.toys:noisy") == 0
    assert_loads_as_base("run/model", "base")


@pytest.mark.parametrize("kind", _KINDS)
@pytest.mark.slow
def test_our_adapter_works_on_each_class_of_its_base(train, kind):
    assert sft(f"--model={saved_base(kind)}", "--lora-rank=2") == 0
    expected = logits_of(load_causal_lm("run", CPU)[0])
    assert not torch.allclose(expected, logits_of(whole("base")), atol=1e-2)
    loaded = [whole("run/model"), peft.PeftModel.from_pretrained(whole("base"), "run/model")]
    if kind != "qwen3_vl":
        loaded.append(AutoModelForCausalLM.from_pretrained("run/model"))
        loaded.append(peft.AutoPeftModelForCausalLM.from_pretrained("run/model"))
    for model in loaded:
        assert_within(logits_of(model), expected, 1e-4)
    assert {name: Path("run/model", name).read_text() for name in PROCESSOR} == PROCESSOR


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.slow
def test_save_model_of_the_text_part(tmp_path, rank):
    model = AutoModelForCausalLM.from_pretrained(base := saved_base("qwen3_5", tmp_path / "base"))
    trainer = trainer_of(model, steps=1, learning_rate=0.01, lora_rank=rank, max_response_tokens=4)
    list(trainer.train(PROMPTS))
    trainer.save_model(tmp_path / "tuned")
    assert_within(logits_of(whole(tmp_path / "tuned")), logits_of(model), 1e-4)
    assert not torch.allclose(logits_of(model), logits_of(whole(base)), atol=1e-2)


def test_a_checkpoint_holds_the_text_part_alone_as_it_did_in_earlier_releases(train):
    assert train(f"--model={saved_base('qwen3_5')}", "--steps=1") == 0
    stored = [name for name in load_file("run/checkpoint.safetensors") if "weight/model." in name]
    text = AutoModelForCausalLM.from_pretrained("base")
    assert set(stored) == {f"weight/model.{name}" for name, _ in text.named_parameters()}


def test_an_adapter_that_fits_only_the_text_part_is_mended_by_saving_it(train):
    tuned = adapter_on(AutoModelForCausalLM.from_pretrained(saved_base("qwen3_5")))
    model = AutoModelForCausalLM.from_pretrained("adapter")
    for name, weight in model.named_parameters():
        weight.requires_grad_("lora_" in name)
    trainer_of(model).save_model("mended")
    assert_within(logits_of(whole("mended")), logits_of(tuned), 1e-4)


def adapter_on(model, folder="adapter"):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "qkv"], init_lora_weights=False)
    (wrapped := peft.get_peft_model(model, config)).save_pretrained(folder)
    return wrapped


@pytest.mark.parametrize("loader", [AutoModelForImageTextToText, AutoModelForCausalLM])
@pytest.mark.slow
def test_an_adapter_of_either_class_as_the_model(train, loader):
    tuned = adapter_on(loader.from_pretrained(saved_base("qwen3_5")))
    assert not torch.allclose(logits_of(tuned), logits_of(whole("base")), atol=1e-2)
    assert_within(logits_of(load_causal_lm("adapter", CPU)[0]), logits_of(tuned), 1e-4)

    classifier, _ = load_with_one_output("adapter", CPU)
    trunks = classifier.base_model, tuned.get_base_model().base_model
    assert_within(*(trunk.eval()(input_ids=TEXT)[0].detach() for trunk in trunks), 1e-4)

    assert sft("--model=adapter", "--lora-rank=2", "--learning-rate=1e-9") == 0
    assert_within(logits_of(whole("run/model")), logits_of(tuned), 1e-4)
    assert Path("run/model/processor_config.json").exists()


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe", "qwen3_vl"])
@pytest.mark.slow
def test_a_reward_model_from_a_vision_model(train, kind):
    write_rows("l.jsonl", preferences(10))
    flags = ["--labels=l.jsonl", f"--model={saved_base(kind)}", "--max-response-tokens=3"]
    assert main(["train-reward", *flags, "--out=rm"]) == 0
    first, second = (load_reward("rm")(["the cat"] * 2, [" good", " a bad"]) for _ in range(2))
    assert torch.equal(first, second)  # No weight is random.
    assert first[0] != first[1]


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3"])
def test_saving_without_the_base_keeps_the_training_and_says_what_is_missing(tmp_path, kind):
    model, tokenizer = load_causal_lm(base := saved_base(kind, tmp_path / "base"), CPU)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The files of")
        export(model, tokenizer, tmp_path / "whole", Ranks())
    shutil.rmtree(base)
    with pytest.warns(UserWarning, match="base are gone, so .*part has only what was loaded"):
        export(model, tokenizer, tmp_path / "part", Ranks())
    assert_within(logits_of(load_causal_lm(str(tmp_path / "part"), CPU)[0]), logits_of(model), 1e-4)
