import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_ext._cli import _train_samples
from rlhf_ext._lm import TextCodec, cut
from rlhf_ext.train import PPOConfig, PPOTrainer
from tests.train import toys
from tests.train.toys import BAD, CAT, DOG, GOOD, STOP, THE, A, trainer_of


def text_of(template=None, **settings):
    tokenizer = toys.tokenizer()
    tokenizer.chat_template = template
    return TextCodec(toys.model(), tokenizer, PPOConfig(**settings))


@pytest.mark.parametrize(("keep", "kept"), [("end", [BAD, DOG]), ("start", [THE, CAT])])
def test_a_cut_spares_the_prefix_and_suffix(keep, kept):
    text = text_of(max_prompt_tokens=2, prompt_keep=keep, prompt_prefix="a ", prompt_suffix=" .")
    assert text.encode("the cat good bad dog") == ([A, *kept, STOP], True)
    assert text.encode("good cat") == ([A, GOOD, CAT, STOP], False)


def test_the_models_context_lowers_the_limit_and_cuts_are_counted():
    trainer = trainer_of(prompt_suffix=" .", max_prompt_tokens=256)
    with pytest.warns(UserWarning, match="2 of 3 prompts are too long, .* their last 27 tokens"):
        trainer.train(["the " * 100 + "dog", "a " * 27, "a " * 28])
    assert trainer._sampler.text.encode("the " * 100 + "dog")[0] == [THE] * 26 + [DOG, STOP]


def test_by_default_a_prompt_is_whole_or_refused():
    long = toys.of_family("llama", max_position_embeddings=1024)
    trainer = trainer_of(long, prompt_suffix=" .")
    assert trainer._sampler.text.encode("the " * 1003) == ([THE] * 1003 + [STOP], False)
    with pytest.raises(ValueError, match=r"prompt 1 .* has 1005 tokens, .* leave 1004"):
        trainer.train(["a", "the " * 1004, "a"])


def test_a_chat_template_is_used_if_there_is_one():
    template = "a {{ messages[0].content }}{{ ' good' if add_generation_prompt }}"
    assert text_of(template, max_prompt_tokens=1).encode("the cat") == ([A, CAT, GOOD], True)
    assert text_of(template, chat_template=False).encode("the cat") == ([THE, CAT], False)


def test_a_response_keeps_the_space_that_parts_it_from_its_prompt(monkeypatch):
    toys.script_samples(monkeypatch, [[GOOD, DOG]])
    rollout = trainer_of(max_response_tokens=2).rollout(["the cat"])
    assert toys.tokenizer().decode([GOOD, DOG]) == "good dog"
    assert rollout.responses == [" good dog"]
    assert _train_samples.responses_of(rollout, toys.tokenizer(), PPOConfig())[0]["tokens"] == [
        " good",
        " dog",
    ]


def test_the_reward_gets_the_prompt_as_the_user_gave_it():
    seen = []
    settings = {"max_prompt_tokens": 1, "prompt_suffix": " ."}
    trainer_of(reward=lambda p, _: seen.extend(p) or [0], **settings).rollout(["the cat"])
    assert seen == ["the cat"]


@pytest.mark.download
def test_with_gpt2s_tokenizer():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    assert (
        cut(tokenizer, "One two.\nThree four.\nFive six seven", 10, "lines")
        == "One two.\nThree four."
    )
    assert cut(tokenizer, "One two three", 2, "lines") == "One two"
    assert cut(tokenizer, "a🙂🙂", 4, "start") == "a🙂"
    assert _train_samples._pieces(tokenizer, tokenizer("a🙂 b")["input_ids"]) == [
        "a",
        "",
        "🙂",
        " b",
    ]


@pytest.mark.slow
@pytest.mark.download
def test_smollm2_answers_in_its_own_turn():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = PPOConfig(epochs=1, temperature=0.1, gradient_checkpointing=True, micro_batch_size=2)
    trainer = PPOTrainer(model, tokenizer, lambda _, texts: list(map(len, texts)), config)
    rollout = trainer.rollout(["What is the capital of France?", "Hello!", "What is 2 + 2?"])
    wanted = tokenizer.apply_chat_template(
        [{"role": "user", "content": rollout.prompts[0]}], add_generation_prompt=True
    )
    assert trainer._sampler.text.encode(rollout.prompts[0])[0] == wanted["input_ids"]
    assert "Paris" in rollout.responses[0]
    assert "eos" in rollout.stops
    assert trainer.update(rollout)["approx_kl"] < 1e-6
