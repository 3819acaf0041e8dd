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
pytestmark = pytest.mark.filterwarnings("ignore:.*not to be learned")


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


def learned(path, model, tokenizer, **settings):
    """Each example's ids, and the texts of its learned spans."""
    text = (format := ExampleFormat(**settings)).codec(model, tokenizer)
    pairs = read_completions(path, RowReader())
    parts = [part for pair in pairs for part in text.split_conversation(*pair)]
    examples = completion_examples(parts, model, tokenizer, format)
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
    with pytest.raises(ValueError, match="leaves out the <think> block"):
        learned(path, model, tokenizer_of(cutting))


def thinking(text, key="reasoning_content"):
    return turn("assistant", text) | {key: f"so {text}"}


@pytest.mark.parametrize("settings", [{}, {"system_prompt": "Be brief.", "strict": False}])
def test_each_reply_is_learned_once_with_its_reasoning(tmp_path, model, settings):
    asked, result = turn("user", "?"), turn("tool", "4")
    turns = [asked, turn("assistant", "a"), asked, thinking("b") | {"tool_calls": [CALL]}, result]
    turns += [turn("assistant", "c"), asked, thinking("d") | {"weight": 0}, asked, thinking("e")]
    turns += [asked, thinking("f")]
    write_rows(path := tmp_path / "d.jsonl", [{"messages": turns}])
    tokenizer = tokenizer_of(TEMPLATES["qwen3"])
    found = learned(path, model, tokenizer, **settings)
    call = f"<call>{json.dumps(CALL['function'])}</call>"
    assert [spans for _, spans in found] == [
        [f"<think>so b</think>b{call}<|end|>", "c<|end|>"],  # c is written with b's in view.
        ["<think>so e</think>e<|end|>"],
        ["a<|end|>", "<think>so f</think>f<|end|>"],
    ]
    system = [turn("system", "Be brief.")] if settings else []
    for (ids, _), end in zip(found, (6, 10, 12), strict=True):
        assert ids == tokenizer.apply_chat_template(system + turns[:end])["input_ids"][:-1]

    keeping = tokenizer_of(TEMPLATES["qwen3"].replace("loop.index0 > ns.last and ", ""))
    ((_, spans),) = learned(path, model, keeping, **settings)
    assert len(spans) == 5


@pytest.mark.parametrize("tags", [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_reasoning_in_the_text_of_earlier_replies(tmp_path, model, tags):
    cut = f"«{{{{ m.content if loop.last else m.content.split('{tags[1]}')[-1] }}}}"
    tokenizer = tokenizer_of(TEMPLATES["gemma"].replace("«{{ m.content | trim }}", cut))
    replies = ["so".join(tags) + text for text in "ab"]
    turns = [one for text in replies for one in (turn("user", "?"), turn("assistant", text))]
    write_rows(path := tmp_path / "d.jsonl", [{"messages": turns}])
    found = [spans for _, spans in learned(path, model, tokenizer)]
    assert found == [[f"{text}<|over|>"] for text in replies]


@pytest.mark.parametrize(
    "field",
    [
        *({key: 0.0} for key in ("loss_weight", "loss_scale", "loss_mask")),
        *({key: False} for key in ("train", "training", "loss")),
        {"masked": True},
        {"loss": "False", "weight": 1},
    ],
)
def test_a_reply_that_another_tool_marks_is_not_learned(tmp_path, model, field):
    wanted = {key: key != "masked" for key in field}
    turns = [turn("user", "?"), turn("assistant", "a") | field]
    turns += [turn("user", "?"), turn("assistant", "b") | wanted]
    write_rows(path := tmp_path / "d.jsonl", [{"messages": turns}])
    tokenizer = tokenizer_of(TEMPLATES["qwen3"])
    for strict in (True, False):
        assert [x for _, x in learned(path, model, tokenizer, strict=strict)] == [["b<|end|>"]]
    assert "assistant\na<|end|>" in tokenizer.decode(prompt_ids(path, model, tokenizer))


def calling(arguments):
    function = {"name": "add", "arguments": arguments}
    turns = [
        turn("user", "?"),
        turn("assistant", "") | {"tool_calls": [CALL | {"function": function}]},
    ]
    return {"messages": [*turns, turn("tool", "4"), turn("assistant", "Four.")]}


def writing_arguments(how):
    """A tokenizer whose template writes `a`, a call's arguments, in that way."""
    code = "{{ c.function.name }} {% set a = c.function.arguments %}" + how
    return tokenizer_of(TEMPLATES["llama3"].replace("{{ c.function | tojson }}", code))


@pytest.mark.parametrize(
    ("how", "written"),
    [
        ("{{ a | tojson }}", '{"a": "é", "b": null}'),
        ("{{ a if a is string else a | tojson }}", '{"a": "é", "b": null}'),
        ("{% for k, x in a.items() %}{{ k }}={{ x }};{% endfor %}", "a=é;b=None;"),
        # These need text.
        ("{{ '' + a }}", '{"a": "é", "b": null}'),
        ("{{ a }}", '{"a": "é", "b": null}'),
        ("{{ a if a is string }}", '{"a": "é", "b": null}'),
    ],
)
def test_arguments_as_text_give_what_an_object_gives(tmp_path, model, how, written):
    tokenizer, arguments = writing_arguments(how), {"a": "é", "b": None}
    text = json.dumps(arguments, separators=(",", ":"))
    for form in (arguments, text, json.dumps(text)):
        write_rows(path := tmp_path / "d.jsonl", [calling(form)])
        assert learned(path, model, tokenizer)[0][1][0] == f"<call>add {written}</call><|eom|>"
        assert f"<call>add {written}</call>" in tokenizer.decode(prompt_ids(path, model, tokenizer))
    assert (
        tokenizer.convert_tokens_to_ids("<|eom|>") in TextCodec(model, tokenizer, PPOConfig()).eos
    )


@pytest.mark.parametrize("template", [TEMPLATES["qwen3"], ""], ids=["template", "none"])
@pytest.mark.parametrize(("text", "arguments"), [('{"a":1}', {"a": 1}), ("", {})])
def test_arguments_as_text_in_a_whole_call(tmp_path, model, template, text, arguments):
    def read(form):
        write_rows(path := tmp_path / "d.jsonl", [calling(form)])
        return learned(path, model, tokenizer), prompt_ids(path, model, tokenizer)

    tokenizer = tokenizer_of(template)
    assert read(text) == read(arguments)


def test_arguments_that_are_no_object_are_written_as_they_are_or_refused(tmp_path, model):
    write_rows(path := tmp_path / "d.jsonl", [calling("print(4)")])
    either = writing_arguments("{{ a if a is string else a | tojson }}")
    assert learned(path, model, either)[0][1][0] == "<call>add print(4)</call><|eom|>"
    for read in (learned, prompt_ids):
        with pytest.raises(ValueError, match=r"line 1: .* a JSON object, got 'print\(4\)'"):
            read(path, model, writing_arguments("{{ a | tojson }}"))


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
@pytest.mark.mostly_slow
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
@pytest.mark.mostly_slow
def test_a_marker_in_any_field_reaches_the_model_or_is_refused(tmp_path, model, family):
    tokenizer, chance, outcomes = tokenizer_of(TEMPLATES.get(family, "")), random.Random(0), set()
    for _ in range(80):
        row, is_reply, is_last, is_thought = with_a_marker(chance)
        write_rows(path := tmp_path / "d.jsonl", [row])
        try:
            examples = learned(path, model, tokenizer)
            asked = tokenizer.decode(prompt_ids(path, model, tokenizer))
        except ValueError as error:
            outcomes.add("refused" if "line 1" in str(error) else str(error))
            continue
        outcomes.add("reached")
        assert any("MARKER" in tokenizer.decode(ids) for ids, _ in examples), row
        assert sum("MARKER" in span for _, spans in examples for span in spans) == is_reply, row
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
