"""From the same replies, our trainer builds the tokens and the messages that TRL's builds."""

import json
from pathlib import Path

import pytest
import tomlkit
import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GenerationMixin, PreTrainedTokenizerFast
from trl.chat_template_utils import add_response_schema

from build_tools.graph import ROOT
from examples.calculator import multiply
from tests.integrations import trl_runs
from tests.train import agents, toys

TAGS = "<|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|>".split()  # noqa: SIM905
PROMPT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}]
CALLS = [("multiply", {"a": 6, "b": 7}), ("look", {"place": "é"}), ("look", {}), ("fly", {})]


class Room:
    def reset(self, **row):
        return f" You are in the {row['room']}."

    def look(self, place: str) -> dict:
        """Looks around.

        Args:
            place: where.
        """
        return {"seen": f'"{place}"\n'}


def tokenizer_of(template):
    """It has merges, so that a text which is cut in another place gives other ids."""
    words = Tokenizer(models.BPE())
    words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words.decoder, letters = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=letters, special_tokens=TAGS)
    words.train_from_iterator(template.replace("\\n", "\n").split("}}"), trainer)
    words.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    end = "<|eot_id|>" if "<|eot_id|>" in template else "<|im_end|>"
    special = {"bos_token": "<s>", "eos_token": end, "pad_token": "<pad>"}
    made = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, **special)
    return add_response_schema(made)


def replies_of(family, end):
    if family == "llama3_1":
        calls = [json.dumps({"name": name, "parameters": given}) for name, given in CALLS]
    else:
        texts = [json.dumps({"name": name, "arguments": given}) for name, given in CALLS]
        calls = [f"<tool_call>\n{text}\n</tool_call>" for text in texts]
        calls += ["Both.\n" + "\n".join(calls[:2])]
    thought = "<think>\nHm.\n</think>\n\n" * (family == "qwen3")
    return [thought + text + end for text in [*calls, "Done."]]


@pytest.mark.parametrize("options", [{}, {"enable_thinking": False}], ids=str)
@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3_1"])
def test_an_episode_is_trls(tmp_path, monkeypatch, family, options):
    template = Path(trl.__file__).with_name("chat_templates") / f"{family}.jinja"
    words, row = tokenizer_of(template.read_text()), {"prompt": PROMPT, "room": "hall"}
    replies, seen = (
        replies_of("qwen2_5" if options and family == "qwen3" else family, words.eos_token),
        {},
    )
    left = iter(replies)

    def generate(_, input_ids, **__):
        seen.setdefault("prompt_ids", input_ids[0].tolist())
        reply = torch.tensor(words(next(left))["input_ids"])
        return torch.cat([input_ids, reply.expand(len(input_ids), -1)], 1)

    def reward(completions, completion_ids, **_):
        seen.update(messages=completions[0], ids=completion_ids[0])
        return [0.0] * len(completions)

    monkeypatch.setattr(GenerationMixin, "generate", generate)
    model = toys.of_family("llama", vocab_size=len(words), eos_token_id=words.eos_token_id)
    given = {"tools": [multiply], "environment_factory": Room, "processing_class": words}
    given["train_dataset"] = Dataset.from_list([row])
    settings = {"num_generations": 2, "per_device_train_batch_size": 2, "max_steps": 1}
    settings |= {"max_completion_length": 1000, "chat_template_kwargs": options}
    theirs = trl_runs.trainer_of("GRPO", model, tmp_path, reward, arguments=given, **settings)
    mask = theirs._generate_and_score_completions([row, row])["tool_mask"][0]

    own = {"max_response_tokens": 1000, "chat_template_kwargs": options, "strict": not options}
    ours = agents.trainer_of(words, tools=[multiply], environment=Room, **own)
    agents.script_replies(monkeypatch, words, [replies])
    rollout = ours.rollout([row])
    assert rollout.prompt_ids[0] == seen["prompt_ids"]
    assert rollout.tokens[0].tolist() == seen["ids"]
    assert rollout.mask[0].tolist() == mask.bool().tolist()
    assert rollout.messages[0] == seen["messages"]
    assert sum(one["role"] == "assistant" for one in seen["messages"]) == len(replies)


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3"])
def test_the_docs_response_template_finds_qwens_calls(monkeypatch, family):
    template = Path(trl.__file__).with_name("chat_templates") / f"{family}.jinja"
    words, found = tokenizer_of(template.read_text()), []
    documented = (ROOT / "docs" / "agents.md").read_text().split("```toml")[1].split("```")[0]
    for parses in (
        words.response_template,
        tomlkit.parse(documented).unwrap()["response_template"],
    ):
        words.response_template = parses
        ours = agents.trainer_of(
            words, tools=[multiply], environment=Room, max_response_tokens=1000
        )
        with monkeypatch.context() as patch:
            agents.script_replies(patch, words, [replies_of(family, words.eos_token)])
            (messages,) = ours.rollout([{"prompt": PROMPT, "room": "hall"}]).messages
        found.append([(one["content"].strip(), one.get("tool_calls")) for one in messages])
    assert found[0] == found[1]
