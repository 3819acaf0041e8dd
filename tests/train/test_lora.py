"""LoRA in the trainer and the commands, and adapters as models and rewards."""

import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rlhf_ext._cli import main
from rlhf_ext._lm import Classifier, load_causal_lm
from rlhf_ext._settings import ComputeSettings
from rlhf_ext.feedback import load_reward
from tests.batches import assert_within
from tests.feedback.helpers import preferences, summary_of, write_rows
from tests.hf.families import tiny
from tests.train import toys
from tests.train.toys import CAT, GOOD, PROMPTS, THE, trainer_of

peft = pytest.importorskip("peft")  # A machine that runs `make gpu-check` may lack it.
CPU, TEXT = torch.device("cpu"), torch.tensor([[THE, CAT, GOOD]])
SMALL = {"steps": 3, "batch_size": 8, "learning_rate": 0.01, "cut_off": "score"}


def logits_of(model):
    return model.eval()(TEXT.to(model.device)).logits.detach()


def with_peft(model, **options):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, **options)
    return peft.get_peft_model(model, config)


def test_the_reference_is_the_same_weights_without_the_adapter(device):
    model = toys.model(0.2).to(device)
    before, places = logits_of(model), {weight.data_ptr() for weight in model.parameters()}
    trainer = trainer_of(model, lora_rank=2, **SMALL)
    first, *_, last = trainer.train(PROMPTS)
    assert abs(first["kl"]) < 1e-4 < abs(last["kl"])
    assert {weight.data_ptr() for weight in trainer.reference_model.parameters()} == places
    assert torch.equal(logits_of(trainer.reference_model), before)
    assert not torch.allclose(logits_of(model), before, atol=1e-2)


def test_a_saved_adapter_opens_in_transformers_and_peft(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(base := toys.save(tmp_path / "b", toys.model(0.2)))
    trainer = trainer_of(model, lora_rank=2, **SMALL)
    list(trainer.train(PROMPTS))
    trainer.save_model(out := tmp_path / "tuned")
    assert all("lora" in name for name in load_file(out / "adapter_model.safetensors"))
    for loaded in (
        AutoModelForCausalLM.from_pretrained(out),
        peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), out),
        load_causal_lm(str(out), CPU)[0],
    ):
        assert_within(logits_of(loaded), logits_of(model), 1e-5)
    with pytest.raises(ValueError, match="must be new, empty or a saved model"):
        trainer.save_model(tmp_path)


@pytest.mark.parametrize("own", [False, True])
def test_load_under_a_fresh_adapter(tmp_path, own):
    base = toys.model(0.2)

    def fresh():
        model = copy.deepcopy(base)
        return trainer_of(with_peft(model) if own else model, lora_rank=None if own else 2, **SMALL)

    first = fresh()
    steps = first.train(PROMPTS)
    next(steps)
    first.save(tmp_path / "state")
    (second := fresh()).load(tmp_path / "state")
    assert list(second.train(PROMPTS)) == list(steps)


@pytest.mark.parametrize("again", [[], ["--lora-rank=2"]])
@pytest.mark.slow
def test_an_adapter_as_the_model(train, again):
    assert train("--lora-rank=2", "--out=first") == 0
    assert not any("wte" in name for name in load_file("first/checkpoint.safetensors"))
    assert train("--model=first", "--learning-rate=1e-9", *again) == 0
    toy, first, second = (
        logits_of(AutoModelForCausalLM.from_pretrained(name))
        for name in ("toy", "first/model", "run/model")
    )
    assert_within(second, first, 1e-4)
    assert not torch.allclose(first, toy, atol=1e-2)


def test_an_adapter_as_the_reward(train, tmp_path):
    base = toys.classifier(["score"])
    base.load_state_dict(AutoModelForCausalLM.from_pretrained("toy").state_dict(), strict=False)
    base.name_or_path = base.config.name_or_path = str(tmp_path / "toy")
    model = with_peft(base, task_type="SEQ_CLS", init_lora_weights=False).eval()
    model.save_pretrained("adapter")
    reward = Classifier.named("adapter", CPU, ComputeSettings(), None, False)
    assert_within(reward(["the cat"], [" good"]), logits_of(model)[0], 1e-5)
    assert train("--reward=adapter") == 0


def test_sft(train):
    write_rows("d.jsonl", [{"prompt": "the " * n + "cat", "completion": "good"} for n in range(20)])
    flags = ["--data=d.jsonl", "--model=toy", "--learning-rate=0.01", "--epochs=10"]
    assert main(["sft", *flags, "--out=tuned", "--lora-rank=2"]) == 0
    assert Path("tuned/model/adapter_model.safetensors").exists()
    assert logits_of(AutoModelForCausalLM.from_pretrained("tuned/model"))[0, 1].argmax() == GOOD


@pytest.mark.parametrize("family", ["llama", "cohere2"])
@pytest.mark.parametrize("rank", ["none", "2"])
@pytest.mark.slow
def test_a_reward_model_with_or_without_a_classifier_class(train, family, rank):
    start = toys.of_family(family)
    write_rows("l.jsonl", preferences(200))
    flags = ["--labels=l.jsonl", "--learning-rate=0.01", "--epochs=8", f"--lora-rank={rank}"]
    flags += [f"--model={toys.save('start', start)}", "--stop-strings=."]
    assert main(["train-reward", *flags, "--out=rm"]) == 0
    assert summary_of("rm")["accuracy"] > 0.6
    good, bad = load_reward("rm")(["the cat"] * 2, [" good good", " a bad bad"])
    assert good > bad
    embedding = load_file("rm/model/model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(embedding, start.model.embed_tokens.weight) == (rank == "2")
    assert train("--reward=rm") == 0


def test_an_adapter_whose_base_has_changed_is_refused(train, capsys):
    assert train("--lora-rank=2", "--out=first") == 0
    toys.save("toy", toys.model(0.2))
    assert train("--model=first") == 1
    assert "are not those that the adapter was trained on" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "left"),
    [
        ("mixtral", None),
        ("gpt_oss", "experts.down_proj, experts.gate_up_proj"),
        ("llama4_text", "experts.down_proj, experts.gate_up_proj, feed_forward.router"),
        ("mamba", "mixer.dt_proj, mixer.out_proj"),
    ],
)
@pytest.mark.mostly_slow
def test_what_gets_no_adapter_is_named(recwarn, kind, left):
    trainer = trainer_of(
        model := tiny(kind), toys.noisy, lora_rank=2, max_response_tokens=4, **SMALL
    )
    said = [str(w.message) for w in recwarn if "LoRA adapts" in str(w.message)]
    assert said == [f"LoRA adapts every linear layer but {left}."] * bool(left)
    list(trainer.train(PROMPTS))
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("added", "options"),
    [
        (0, {"target_modules": ["q_proj", "lm_head"]}),
        (0, {"target_modules": ["embed_tokens"]}),
        (2, {}),
        (2, {"target_modules": ["embed_tokens", "lm_head"]}),
        (2, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_an_adapter_on_tied_or_added_embeddings(tmp_path, added, options):
    base = toys.save(tmp_path / "base", toys.of_family("llama", tie_word_embeddings=True))
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(len(toys.WORDS) + added)
    options = {"target_modules": ["q_proj"]} | options
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **options))
    model.save_pretrained(tmp_path / "adapter")
    loaded = load_causal_lm(str(tmp_path / "adapter"), CPU)[0]
    assert_within(logits_of(loaded), logits_of(model), 1e-5)
    trainer = trainer_of(loaded, **SMALL)
    trainer.save_model(tmp_path / "again")
    assert_within(
        logits_of(load_causal_lm(str(tmp_path / "again"), CPU)[0]), logits_of(model), 1e-5
    )
    assert_within(logits_of(trainer_of(model).reference_model), logits_of(model), 1e-5)


def test_a_lora_run_as_the_start_of_a_reward_model(train):
    assert train("--lora-rank=2", "--out=first") == 0
    write_rows("l.jsonl", preferences(10))
    flags = ["--labels=l.jsonl", "--model=first", "--learning-rate=1e-9", "--out=rm"]
    assert main(["train-reward", *flags]) == 0
    models = load_reward("rm").model, load_causal_lm("first", CPU)[0]
    assert_within(*(m.eval().base_model(TEXT)[0].detach() for m in models), 1e-5)


@pytest.mark.parametrize("lora", [[], ["--lora-rank=2"]])
@pytest.mark.slow
def test_sft_trains_the_text_model_of_a_multimodal_one(train, lora):
    write_rows("d.jsonl", [{"prompt": "the " * n + "cat", "completion": "good"} for n in range(20)])
    flags = ["--data=d.jsonl", "--learning-rate=0.01", "--epochs=3", "--gradient-checkpointing"]
    assert main(["sft", f"--model={toys.save('g', tiny('gemma3'))}", "--out=o", *flags, *lora]) == 0
    assert summary_of("o")["validation_loss"] < summary_of("o")["validation_loss_before"]


def test_qlora(tmp_path):
    pytest.importorskip("bitsandbytes")
    base = toys.save(
        tmp_path / "base", toys.of_family("llama", hidden_size=64, intermediate_size=64)
    )
    quantized = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=quantized)
    trainer = trainer_of(model, lora_rank=2, **SMALL)
    first, *_, last = trainer.train(PROMPTS)
    assert abs(first["kl"]) < 1e-3 < abs(last["kl"])
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    trainer.save_model(tmp_path / "tuned")
    again = AutoModelForCausalLM.from_pretrained(base, quantization_config=quantized)
    again = peft.PeftModel.from_pretrained(again, tmp_path / "tuned")
    with torch.no_grad():  # bitsandbytes has another kernel for inference.
        assert_within(logits_of(again), logits_of(model), 1e-3)
