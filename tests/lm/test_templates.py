"""All of a conversation reaches the model or is refused, and the assistant's part is learned."""

import json
import random
import re

import pytest
from transformers import AutoTokenizer

from rlhf_ext._cli import main
from rlhf_ext._data import RowReader, read_completions, read_prompts, turn
from rlhf_ext._lm import ExampleFormat, TextCodec, completion_examples
from rlhf_ext.train import PPOConfig
from tests.feedback.helpers import write_rows
from tests.lm.templates import TEMPLATES, tokenizer_of
from tests.train import toys

WITH_TOOLS = ("qwen3", "llama3", "mistral", "gpt_oss")
THOUGHT = {"qwen3": "reasoning_content", "gpt_oss": "thinking"}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": {"a": "2"}}}
pytestmark = pytest.mark.filterwarnings("ignore:.*(lose their reasoning|not to be learned)")


@pytest.fixture
def model():
    return toys.of_family("llama", vocab_size=300, max_position_embeddings=4096, eos_token_id=None)


def row_for(family):
    turns = [turn("system", "Be brief.")] * (family != "gemma")
    turns += [turn("user", " Hi <|end|> "), turn("assistant", "<b>Yes?"), turn("user", "2 + 2?")]
    if family in WITH_TOOLS:
        turns += [turn("assistant", "") | {"tool_calls": [CALL]}]
        turns += [turn("tool", 'It is "4"') | {"tool_call_id": "c1"}]
    turns += [
        turn("assistant", "Four é.") | ({THOUGHT[family]: "So."} if family in THOUGHT else {})
    ]
    return {"messages": turns} | ({"tools": TOOLS} if family in WITH_TOOLS else {})


def learned(path, model, tokenizer):
    """Each example's ids, and the texts of its learned spans."""
    examples = completion_examples(
        read_completions(path, RowReader()), model, tokenizer, ExampleFormat()
    )
    return [
        (list(ids), [tokenizer.decode(list(ids[a:b])) for a, b in spans]) for ids, spans in examples
    ]


def prompt_ids(path, model, tokenizer, **settings):
    text = TextCodec(model, tokenizer, PPOConfig(**settings))
    text.check(prompts := read_prompts(path))
    return text.encode(prompts[0])[0]


@pytest.mark.parametrize("family", TEMPLATES)
def test_the_template_decides_the_tokens(tmp_path, model, family):
    tokenizer, row = tokenizer_of(TEMPLATES[family]), row_for(family)
    write_rows(path := tmp_path / "d.jsonl", [row])
    turns, tools = row["messages"], row.get("tools")
    asked = tokenizer.apply_chat_template(turns[:-1], tools, add_generation_prompt=True)
    assert prompt_ids(path, model, tokenizer) == asked["input_ids"]

    marked = tokenizer_of(TEMPLATES[family], True).apply_chat_template(turns, tools, tokenize=False)
    wanted = re.findall("«(.*?)»", marked, re.DOTALL)
    ((ids, found),) = learned(path, model, tokenizer)
    assert found == wanted
    assert ids == tokenizer.apply_chat_template(turns, tools)["input_ids"][: len(ids)]
    assert TextCodec(model, tokenizer, PPOConfig()).eos >= {ids[-1]}

    next(one for one in turns if one["role"] == "assistant")["weight"] = 0
    write_rows(path, [row])
    assert learned(path, model, tokenizer) == [(ids, wanted[1:])]


def test_two_replies_in_a_row(tmp_path, model):
    replies = [turn("assistant", text) | {"weight": text != "b"} for text in "abc"]
    write_rows(path := tmp_path / "d.jsonl", [{"messages": [turn("user", "Hi"), *replies]}])
    assert learned(path, model, tokenizer_of(TEMPLATES["qwen3"]))[0][1] == ["a<|end|>", "c<|end|>"]


def test_thought_that_the_template_cuts_from_a_replys_text(tmp_path, model):
    cutting = TEMPLATES["r1"].replace("«{{ m.content }}", "«{{ m.content.split('</think>')[-1] }}")
    turns = [turn("user", "a"), turn("assistant", "<think>b</think>c")]
    write_rows(path := tmp_path / "d.jsonl", [{"messages": turns}])
    with pytest.raises(ValueError, match=r"line 1: .* leaves out the <think> block in the assis"):
        learned(path, model, tokenizer_of(cutting))
    # This template's prompt opens the block.
    assert learned(path, model, tokenizer_of(TEMPLATES["r1"]))[0][1] == ["b</think>c</s>"]
    write_rows(path, [{"messages": [*turns, turn("user", "d"), turn("assistant", "e")]}])
    with pytest.warns(UserWarning, match="1 replies lose their reasoning"):
        assert learned(path, model, tokenizer_of(cutting))[0][1] == ["c</s>", "e</s>"]


def test_keywords_from_the_settings_and_from_a_column(tmp_path, model):
    tokenizer, off = tokenizer_of(TEMPLATES["qwen3"]), {"enable_thinking": False}

    def thinks(row, **settings):
        write_rows(tmp_path / "p.jsonl", [{"prompt": "a"} | row])
        return "</think>" not in tokenizer.decode(
            prompt_ids(tmp_path / "p.jsonl", model, tokenizer, **settings)
        )

    assert thinks({})
    assert not thinks({}, chat_template_kwargs=off)
    assert not thinks({"chat_template_kwargs": json.dumps(off)})
    assert thinks({"chat_template_kwargs": {"enable_thinking": True}}, chat_template_kwargs=off)
    assert thinks({"chat_template_kwargs": off}, text_only=True)
    with pytest.raises(ValueError, match="line 1: chat_template_kwargs must not set chat_template"):
        thinks({"chat_template_kwargs": {"chat_template": "b"}})


@pytest.mark.parametrize("command", ["train", "sft", "train-reward", "evaluate"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"role": "developer"}, "leaves out the developer's turn"),
        ({"name": "Ann"}, "leaves out name in the user's turn"),
        ({"tools": TOOLS}, "leaves out tools"),
        ({"images": ["cat.png"]}, "would not see the column images"),
    ],
)
def test_every_command_refuses_what_would_be_lost(train, model, capsys, command, change, words):
    model.save_pretrained("chat")
    tokenizer_of(TEMPLATES["gemma"]).save_pretrained("chat")
    in_turn = {"role", "name"} & set(change)
    row = {"prompt": [turn("user", "a") | (change if in_turn else {}), turn("user", "b")]}
    row |= {"completion": "c", "chosen": "c", "rejected": "d"} | ({} if in_turn else change)
    write_rows("d.jsonl", [row])
    flag = {"sft": "--data", "train-reward": "--labels"}.get(command, "--prompts")
    others = ["--reward=tests.train.toys:goodness"] * (flag == "--prompts")
    others += ["--against=chat"] * (command == "evaluate")
    assert main([command, f"{flag}=d.jsonl", "--model=chat", "--out=o", *others]) == 1
    assert re.search(f"d.jsonl, line 1: .*{words}", capsys.readouterr().err)


def with_a_marker(chance):
    """A random row with MARKER in one field. Also says if that is in a reply, and is reasoning."""
    turns = [turn(chance.choice(["system", "developer"]), "s")] * chance.randrange(2)
    for _ in range(chance.randint(1, 3)):
        turns.append(turn("user", "u"))
        if chance.random() < 0.3:
            turns += [turn("assistant", "") | {"tool_calls": [CALL]}, turn("tool", "r")]
        turns.append(turn("assistant", "a"))
    row = json.loads(json.dumps({"messages": turns}))
    one = chance.choice(row["messages"])
    field = chance.choice(["content"] * 4 + ["reasoning_content", "thinking", "name", "row", "row"])
    if "tool_calls" in one and field == "content":
        one["tool_calls"][0]["function"]["arguments"]["a"] = "MARKER"
    elif field != "row":
        one[field] = "MARKER"
    else:
        values = {"tools": [{"name": "MARKER"}], "documents": [{"text": "MARKER"}]}
        values |= {"chat_template_kwargs": {"mood": "MARKER"}, "images": ["MARKER"]}
        name = chance.choice([*values, "system", "context", "history"])
        row[name] = values.get(name, "MARKER")
    is_reply = field != "row" and one["role"] == "assistant"
    return row, is_reply, one is row["messages"][-1] and is_reply, field in THOUGHT.values()


@pytest.mark.parametrize("family", [*TEMPLATES, None])
def test_a_marker_in_any_field_reaches_the_model_or_is_refused(tmp_path, model, family):
    tokenizer, chance, outcomes = tokenizer_of(TEMPLATES.get(family, "")), random.Random(0), set()
    for _ in range(80):
        row, is_reply, is_last, is_thought = with_a_marker(chance)
        write_rows(path := tmp_path / "d.jsonl", [row])
        try:
            ((ids, spans),) = learned(path, model, tokenizer)
            asked = tokenizer.decode(prompt_ids(path, model, tokenizer))
        except ValueError as error:
            outcomes.add("refused" if "line 1" in str(error) else str(error))
            continue
        if is_thought and is_reply and not is_last and "MARKER" not in tokenizer.decode(ids):
            assert family in THOUGHT, row  # These drop earlier reasoning on purpose.
            continue
        outcomes.add("reached")
        assert "MARKER" in tokenizer.decode(ids), row
        assert ("MARKER" in "".join(spans)) == is_reply, row
        assert ("MARKER" in asked) != is_last or is_thought, row
    assert outcomes == {"reached", "refused"}


@pytest.mark.download
def test_a_real_tokenizer(tmp_path, model):
    tokenizer, row = (
        AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
        row_for("r1"),
    )
    write_rows(path := tmp_path / "d.jsonl", [row])
    assert learned(path, model, tokenizer)[0][1] == ["<b>Yes?<|im_end|>", "Four é.<|im_end|>"]
