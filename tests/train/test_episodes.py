"""Tools and environments: what the policy reads, what rewards see, and what is trained."""

import asyncio
import json
import re
import signal
import sqlite3
import sys
import threading
from dataclasses import replace

import pytest
import torch

from examples.calculator import CHAT_TEMPLATE, RESPONSE_TEMPLATE, correct, multiply, row_of
from rlhf_ext import hf
from rlhf_ext._lm import Classifier
from rlhf_ext.train import PPOConfig, PPOTrainer, _episodes
from tests.lm.templates import TEMPLATES, tokenizer_of
from tests.train import agents, toys
from tests.train.agents import END, call, script_replies, trainer_of


@pytest.fixture
def scripted(monkeypatch):
    """Makes a trainer whose rows write those replies."""

    def make(*episodes, words=None, **options):
        words = words or agents.tokenizer()
        trainer = trainer_of(words, **options)
        hf.explain(trainer._models.policy.model)
        script_replies(monkeypatch, words, episodes)
        return trainer

    return make


def text_of(trainer, ids):
    return trainer._sampler.text.shown(list(ids))


def results_of(rollout):
    return [one["content"] for own in rollout.messages for one in own if one["role"] == "tool"]


class Asking:
    """Asks again until a reply says stop."""

    def step(self, messages):
        return None if "stop" in messages[-1]["content"] else [{"role": "user", "content": "More?"}]


def test_a_call_is_answered_and_only_the_replies_are_trained(scripted):
    trainer = scripted([call(), f"42{END}"], [f"41{END}"], reward=correct, tools=[multiply])
    rollout = trainer.rollout([row_of(6, 7)] * 2)
    function = {"name": "multiply", "arguments": {"a": 6, "b": 7}}
    assert rollout.messages[0] == [
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": function}],
        },
        {"role": "tool", "name": "multiply", "content": "42"},
        {"role": "assistant", "content": "42"},
    ]
    assert (rollout.scores.tolist(), rollout.stops) == ([1, 0], ["eos", "eos"])
    words, turns = trainer._sampler.text.tokenizer, row_of(6, 7)["prompt"] + rollout.messages[0]
    whole = words.apply_chat_template(turns, tools=[multiply], tokenize=False)
    assert text_of(trainer, rollout.prompt_ids[0] + rollout.tokens[0].tolist()) + "\n" == whole
    assert text_of(trainer, rollout.tokens[0, rollout.mask[0]]) == f"{call()}42{END}"
    metrics = trainer.update(rollout)
    assert [metrics[key] for key in ("turns", "tool_calls", "tool_failures")] == [1.5, 0.5, 0]
    assert metrics["sampler_gap"] < 1e-5


def test_what_is_read_gets_no_discount(scripted):
    options = {"gamma": 0.9, "lam": 1.0, "critic": "paper", "reward": lambda responses: [1]}
    rollout = scripted([call(), END], tools=[multiply], **options).rollout(["a"])
    returns = rollout.returns[rollout.mask]
    torch.testing.assert_close(returns, 0.9 ** torch.arange(len(returns)).flip(0))


def test_a_failed_call_goes_back_to_the_model(scripted):
    def leave() -> None:
        """Exits."""
        sys.exit(3)

    async def depart() -> None:
        """Exits."""
        sys.exit(4)

    calls = {
        call(arguments='{"a": "x", "b": 1}'): "invalid literal for int()",
        call(arguments='{"c": 1}'): "unexpected keyword argument",
        call("divide"): "Tool divide not found.",
        call(arguments='{"a": 6'): "The call is malformed",
        call(arguments="[6, 7]"): "The call is malformed: its arguments must be an object",
        call("leave", "{}"): "3",
        call("depart", "{}"): "4",
    }
    trainer = scripted(
        [*calls, call(), END], tools=[multiply, leave, depart], max_response_tokens=1500
    )
    *failures, last = results_of(rollout := trainer.rollout(["a"]))
    assert last == "42"
    for text, wanted in zip(failures, calls.values(), strict=True):
        assert text.startswith("{'error': ")
        assert wanted in text
    assert trainer.update(rollout)["tool_failures"] == 7 / 8


@pytest.mark.parametrize(
    ("limits", "roles", "read"),
    [
        ({"max_turns": 2}, "ata", f"{END}\n<|im_start|>tool\n42{END}\n<|im_start|>assistant\n"),
        ({"max_response_tokens": 35}, "a", f"7}}{END}\n<|im_start|>to"),
        ({"max_response_tokens": 59}, "ata", "assistant\nCALL m"),
    ],
)
@pytest.mark.filterwarnings("ignore:The critic is far off")
def test_an_episode_at_a_limit_is_cut_off(scripted, limits, roles, read):
    options = {"tools": [multiply], "cut_off": "bootstrap", "critic": "paper"}
    trainer = scripted([call()] * 5, **options, **limits)
    torch.nn.init.normal_((critic := trainer._models.critic).weight)
    rollout = trainer.rollout(["a"])
    assert rollout.stops == ["length"]
    assert "".join(one["role"][0] for one in rollout.messages[0]) == roles, "it ends with a reply"
    assert text_of(trainer, rollout.tokens[0]).endswith(read)
    assert not rollout.rewards.any()
    ids = torch.tensor([rollout.prompt_ids[0] + rollout.tokens[0].tolist()])
    value = hf.logprobs_and_values(trainer._models.policy.model, ids, value_head=critic)[2]
    torch.testing.assert_close(rollout.final_values, value, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(rollout.returns[rollout.mask][-1:], rollout.final_values)


def test_an_episode_that_ends_in_its_last_turn_is_not_cut_off(scripted):
    trainer = scripted([END, f"stop{END}"], [END] * 3, environment=Asking, max_turns=2)
    assert trainer.rollout(["a", "b"]).stops == ["eos", "length"]


def test_an_environment_as_trl_defines_it(scripted):
    made = []

    class Counter:
        def reset(self, **row):
            made.append((self, row))
            self.count = row["start"]
            row["notes"].append("changed")
            return f" It is at {self.count}."

        async def add(self, amount: int) -> list:
            """Adds to the counter.

            Args:
                amount: how much.
            """
            self.count += amount
            return [{"type": "text", "text": f"Now {self.count}."}]

        @property
        def broken(self):
            raise AssertionError

        async def get_reward(self):
            return self.count

    def doubled(prompts, completions, environments, **_):
        assert prompts == ["Add. It is at 5."] * 2
        assert [one[-1]["role"] for one in completions] == ["assistant"] * 2
        return [2 * one.count for one in environments]

    adding = call("add", '{"amount": 3}')
    options = {"environment": Counter, "reward": doubled, "reward_weights": (0.5,)}
    trainer = scripted([adding, adding, END], [END], samples_per_prompt=2, batch_size=2, **options)
    row = {"prompt": "Add.", "start": 5, "notes": []}
    rollout = trainer.rollout(next(trainer.batches([row])))
    assert results_of(rollout) == ["Now 8.", "Now 11."]
    assert rollout.scores.tolist() == [22, 10]
    assert made[0][0] is not made[1][0]
    assert (made[1][1], row["notes"]) == (row | {"notes": ["changed"]}, [])
    assert "You may call add." in text_of(trainer, rollout.prompt_ids[0])
    assert trainer.rollout(rollout.prompts[:1]).prompts == ["Add. It is at 5."] * 2
    assert trainer.update(rollout).items() >= {"reward/Counter": 8, "reward/doubled": 16}.items()


def test_step_gets_the_whole_conversation_and_every_reply_that_calls_nothing(scripted):
    seen = []

    class Noting(Asking):
        def reset(self, topic, level=1):
            return f" {topic} {level}"

        def step(self, messages):
            seen.append([one["content"] for one in messages])
            messages[0]["content"] = "changed"
            return super().step(messages)

        def helper(self):
            raise AssertionError("it is no tool")

    trainer = scripted([f"a{END}", call(), f"stop{END}"], environment=Noting, tools=[multiply])
    trainer.rollout([{"prompt": "On", "Topic": "cats", "other": 1}])
    assert seen == [["On cats 1", "a"], ["On cats 1", "a", "More?", "", "42", "stop"]]
    with pytest.raises(ValueError, match=r"Noting\.reset takes topic, but the prompts have no"):
        trainer.batches(["On"])


@pytest.mark.parametrize("family", TEMPLATES)
@pytest.mark.parametrize("by_string", [False, True])
def test_the_tokens_are_the_templates(scripted, family, by_string):
    words = tokenizer_of(TEMPLATES[family])
    template = trainer_of(words)._sampler.text.template
    start = {"mistral": " ", "gpt_oss": "<|channel|>final<|message|>"}.get(family, "")
    ending = "" if by_string else template.ending.text
    options = {"stop_strings": (";;",) * by_string, "environment": Asking, "max_turns": 1}
    trainer = scripted([f"{start}a;;{ending}"], words=words, **options)
    rollout = trainer.rollout(["Hi"])
    turns = [{"role": role, "content": x} for role, x in (("user", "Hi"), ("assistant", "a;;"))]
    turns += Asking().step(turns)
    wanted = words.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    found = text_of(trainer, rollout.tokens[0]).replace("<|return|>", "<|end|>")
    assert found[found.index("a;;") :] == wanted[wanted.index("a;;") :]


def test_reasoning_stays_under_a_template_that_would_drop_it(scripted):
    replies = ["<think>hm</think>a<|end|>", "stop<|end|>"]
    trainer = scripted(replies, words=tokenizer_of(TEMPLATES["qwen3"]), environment=Asking)
    between = "\n<|start|>user\nMore?<|end|>\n<|start|>assistant\n"
    assert text_of(trainer, trainer.rollout(["Hi"]).tokens[0]) == between.join(replies)


def test_with_no_template_an_answer_is_its_text_and_stop_strings_count_in_each_reply(scripted):
    options = {"stop_strings": ("?a", "ab"), "stop_from": 2, "environment": Asking}
    trainer = scripted(["abab", "abstopab"], words=tokenizer_of(""), **options)
    rollout = trainer.rollout(["Hi"])
    assert [one["content"] for one in rollout.messages[0]] == ["abab", "More?", "abstopab"]
    assert (rollout.responses, rollout.stops) == (["ababMore?abstopab"], ["stop_token"])


def test_a_classifier_reads_an_episode_in_its_own_template(scripted):
    words, texts = tokenizer_of(TEMPLATES["gemma"]), []
    judge = Classifier(toys.classifier(["score"]), words, PPOConfig(), chat=True)
    judge.longest, judge.scores = 999, lambda rows: texts.extend(words.decode(rows)) or 0
    scripted([f"a{END}", f"stop{END}"], environment=Asking, reward=judge).rollout(["Hi"])
    assert "a<|over|>\n<|turn|>user\nMore?<|over|>\n<|turn|>model\nstop<|over|>" in texts[0]


def answering(answer):
    return type("Own", (), {"step": lambda _, messages: answer})


def undocumented(a):
    pass


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": [multiply], "parses": None}, "cannot find tool calls.*response_template"),
        (
            {"tools": [multiply], "template": CHAT_TEMPLATE.replace("CALL", "USE")},
            "finds no call in the chat template's own 'USE f",
        ),
        ({"tools": [multiply], "template": ""}, "tools need a chat template"),
        ({"tools": [undocumented]}, "the tool undocumented must be a function with type hints"),
        ({"tools": [multiply, agents.calculator.multiply.__get__(1)]}, "two are named multiply"),
        ({"tools": multiply}, "tools must be a list of functions"),
        ({"tools": [multiply], "reward": None}, "nothing to learn from"),
        ({"tools": [multiply], "stop_at_eos": False}, "a reply must end"),
        ({"environment": Asking()}, "environment_factory must be a class"),
        ({"environment": dict}, "gave a dict, which has no methods"),
    ],
)
def test_what_cannot_work_is_refused_at_once(options, words):
    options = dict(options)
    formats = options.pop("template", CHAT_TEMPLATE), options.pop("parses", RESPONSE_TEMPLATE)
    with pytest.raises((ValueError, TypeError), match=words):
        trainer_of(agents.tokenizer(*formats), **options)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ("More?", r"Own\.step must return None, or a list of messages"),
        ([{"role": "user", "content": [{"type": "image", "image": 1}]}], "must give only text"),
        ([{"role": "assistant", "content": "a"}], "only the messages to add"),
        ([{"role": "tool", "content": "a"}], "leaves out the content of a tool's turn"),
    ],
)
def test_an_answer_that_the_model_could_not_read_is_refused(scripted, answer, words):
    gemma = tokenizer_of(TEMPLATES["gemma"])
    trainer = scripted(["<|over|>"], words=gemma, environment=answering(answer))
    with pytest.raises((ValueError, TypeError), match=words):
        trainer.rollout(["a"])
    assert trainer.can_save


def test_a_plain_tool_runs_in_the_trainers_thread(scripted):
    database = sqlite3.connect(":memory:")

    def query() -> list:
        """Looks something up, with a timeout."""
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return database.execute("select 1").fetchall()

    rollout = scripted([call("query", "{}"), END], tools=[query]).rollout(["a"])
    assert results_of(rollout) == ["[(1,)]"]


@pytest.mark.parametrize("threads", [False, True])
def test_the_calls_of_all_rows_overlap(scripted, threads):
    arrived, all_here = [], threading.Event()

    def meet() -> bool:
        """Waits for the other rows."""
        arrived.append(threading.get_ident())
        if len(arrived) == 5:
            all_here.set()
        return all_here.wait(20)

    async def gather() -> bool:
        """Waits for the other rows."""
        return await asyncio.to_thread(meet)

    tool = meet if threads else gather
    replies = (["x" * row + call(tool.__name__, "{}"), END] for row in range(5))
    trainer = scripted(*replies, tools=[tool], tool_threads=threads)
    assert results_of(trainer.rollout(["a"] * 5)) == ["True"] * 5


def test_rows_finish_while_another_waits_and_each_keeps_its_thread(scripted, monkeypatch):
    monkeypatch.setattr(_episodes, "_PATIENCE_SECONDS", 0.01)
    finished = threading.Event()

    class Slow(Asking):
        def __init__(self):
            self.database, self.was_freed = sqlite3.connect(":memory:"), None

        def step(self, messages):
            if messages[-1]["content"] == "slow":
                self.was_freed = finished.wait(20)
            if len(messages) == 6:
                finished.set()
            return super().step(messages)

        def get_reward(self):
            return self.database.execute("select 1").fetchone()[0] + bool(self.was_freed)

    episodes = [f"slow{END}", f"stop{END}"], [END, END, f"stop{END}"]
    trainer = scripted(*episodes, environment=Slow, reward=None, tool_threads=True)
    assert trainer.rollout(["a", "b"]).scores.tolist() == [2, 1]


def test_waiting_for_one_plain_tool_after_another_is_pointed_out(scripted, monkeypatch):
    monkeypatch.setattr(_episodes.Caller, "__init__", lambda self: setattr(self, "waited", 99.0))
    with pytest.warns(UserWarning, match="Make their functions async"):
        scripted([call(), END], tools=[multiply]).rollout(["a"])


def test_each_result_is_paired_with_its_own_call():
    named = (
        "{% for m in messages %}{% for c in m.tool_calls or [] if c.id == message.tool_call_id %}"
        "{{ c.function.name }}={% endfor %}{% endfor %}{{ message.content }}"
    )
    one_call = "{{ raise_exception('one') if message.tool_calls and message.tool_calls[1:] }}"
    results = [{"role": "tool", "name": name, "content": name.upper()} for name in "ab"]
    for start, wanted in ((named, ["a=A", "b=B"]), (one_call + named, ["a=A", "B"])):
        words = agents.tokenizer(CHAT_TEMPLATE.replace("{{ message.content }}", start))
        text = words.decode(trainer_of(words)._sampler.format.answer([], results, {}))
        assert re.findall(r"tool\n(.*)<", text) == wanted


def test_a_step_that_is_written_as_a_tool_is_one(scripted):
    class Maze:
        def step(self, action: str) -> str:
            """Moves.

            Args:
                action: where to.
            """
            return f"Went {action}."

    class Documented:
        def step(self, conversation: list[dict]) -> None:
            """Ends the episode.

            Args:
                conversation: so far.
            """

    rollout = scripted([call("step", '{"action": "up"}'), END], environment=Maze).rollout(["a"])
    assert results_of(rollout) == ["Went up."]
    assert trainer_of(agents.tokenizer(), environment=Documented)._agent.hooks == {"step"}


class Telling:
    def reset(self, context):
        return f" {context}"


def test_rows_that_differ_only_in_what_reset_takes(tmp_path):
    rows = [{"prompt": "Go.", "context": x} for x in "abc"] + [{"prompt": "Stop.", "context": "a"}]
    unseen = [rows[0], {"prompt": "Go.", "context": "z"}, {"prompt": "Stop.", "context": "z"}]
    (path := tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, unseen)))
    settings = {"eval_prompts": path, "batch_size": 4, "max_response_tokens": 1}
    trainer = trainer_of(agents.tokenizer(), environment=Telling, **settings)
    with pytest.warns(UserWarning, match="left out of training: 2"):
        batch = next(trainer.batches(rows))
    assert set(trainer.rollout(batch).prompts) == {"Go. b", "Go. c"}
    templated = f"<|im_start|>user\nGo.{END}\n<|im_start|>assistant\n"
    with pytest.raises(ValueError, match=r"Telling\.reset can add nothing"):
        trainer.rollout([{"prompt": templated, "context": "a"}])


def test_evaluation_runs_episodes_too(scripted):
    trainer = scripted([call(), f"42{END}"], reward=correct, tools=[multiply], eval_temperature=0)
    assert trainer.evaluate([row_of(6, 7)] * 3) == {"eval/score": 1}


def test_prompt_ids_cannot_be_changed():
    rollout = (trainer := toys.trainer_of()).rollout(["the cat"])
    assert rollout.prompt_ids == [[toys.THE, toys.CAT]]
    with pytest.raises(ValueError, match="prompt_ids cannot be changed"):
        trainer.update(replace(rollout, prompt_ids=[[toys.DOG]]))
    rollout.prompt_ids[0].pop()
    with pytest.raises(ValueError, match="prompt_ids cannot be changed"):
        trainer.update(rollout)


@pytest.mark.parametrize("method", [{}, {"advantage": "grpo", "samples_per_prompt": 8}], ids=str)
def test_a_model_learns_to_use_what_it_is_told(device, method):
    settings = {"steps": 40, "learning_rate": 0.01, "beta": 0.0, "cut_off": "score", "epochs": 1}
    settings |= {"stop_strings": tuple(toys.WORDS[1:]), "schedule": "constant", "batch_size": 64}
    toys.seed_all(0)
    model, config = toys.model(0.1).to(device), PPOConfig(**settings, **method)
    trainer = PPOTrainer(model, toys.tokenizer(), config=config, environment_factory=agents.Echo)
    first, *_, last = trainer.train(["the cat"])
    assert first["turns"] == 3
    assert first["score"] < 1 < 1.7 < last["score"], "by guessing it could reach only 1"
