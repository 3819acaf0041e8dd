"""The trainer's sampling: its responses, the critic's values, and where a response ends."""

import warnings

import pytest
import torch

from rlhf_ext import _backend
from rlhf_ext.hf.sampling import _shared
from rlhf_ext.train import PPOConfig, PPOTrainer
from tests.lm.templates import tokenizer_of
from tests.train import toys
from tests.train.toys import PROMPTS, script_samples, trainer_of


@pytest.fixture(params=["on the host", "as on a device"])
def waits(request, monkeypatch):
    """Whether looking at a tensor is taken to cost a wait."""
    if request.param == "as on a device":
        monkeypatch.setattr(_backend, "on_host", lambda _: False)
    return request.param == "as on a device"


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("mistral", {"sliding_window": 3}), ("openai-gpt", {}), ("mamba", {})],
)
@pytest.mark.mostly_slow
def test_a_row_gets_the_response_that_it_would_get_alone(waits, family, options):
    model, settings = toys.of_family(family, **options), {"max_response_tokens": 10}
    together, alone = (
        trainer_of(model, temperature=4.0, sampling_batch_size=size, **settings)._sampler(
            PROMPTS * 5, 0
        )
        for size in (None, 1)
    )
    assert {"eos", "length"} <= set(together.stops)
    assert (together.responses, together.stops) == (alone.responses, alone.stops)
    mask = together.episodes.mask
    assert torch.equal(mask, alone.episodes.mask)
    torch.testing.assert_close(together.generated.logprobs, alone.generated.logprobs)


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_a_cut_off_row_keeps_its_own_last_value(waits, family):
    model = toys.model(0.3) if family == "gpt2" else toys.of_family(family)
    trainer = trainer_of(model, temperature=4.0, max_response_tokens=10)
    torch.nn.init.normal_((critic := trainer._models.critic).weight)
    sample = trainer._sampler(PROMPTS * 5, 0)
    drawn = sample.generated
    assert 0 < drawn.truncated.sum() < len(drawn.truncated)
    for row, (prompt, completion) in enumerate(
        zip(sample.prompt_ids, sample.completions, strict=True)
    ):
        states = model.base_model(torch.tensor([prompt + completion.ids]))[0]
        values = critic(states[0, len(prompt) - 1 :]).detach()
        found = torch.cat([drawn.values[row, drawn.mask[row]], drawn.final_values[row, None]])
        values[-1] *= drawn.truncated[row]
        torch.testing.assert_close(found, values, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_the_host_waits_once_in_eight_tokens(monkeypatch):
    monkeypatch.setattr(_shared, "FEWEST_STEPS", 100)  # A graph's check waits too.

    def count_waits(tokens):
        settings = {"max_response_tokens": tokens, "stop_at_eos": False}
        sampler = trainer_of(toys.model().cuda(), **settings)._sampler
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                sampler(PROMPTS, 0)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    count_waits(8)  # The first calls load kernels.
    if not (few := count_waits(8)):
        pytest.skip("this torch reports no waits, not even those for the results")
    assert count_waits(40) - few == 4


def stopped(monkeypatch, texts, template="", **settings):
    """What a model that would write these texts, a byte a token, responds with."""
    tokenizer = tokenizer_of(template)
    rows = [tokenizer(text + "x" * 40)["input_ids"][:30] for text in texts]
    script_samples(monkeypatch, rows)
    model = toys.of_family("llama", vocab_size=300, eos_token_id=None)
    config = PPOConfig(max_response_tokens=30, **settings)
    rollout = PPOTrainer(model, tokenizer, toys.goodness, config).rollout(["a"] * len(texts))
    return list(zip(rollout.responses, rollout.stops, strict=True))


@pytest.mark.parametrize("stop", ["</answer>", "é", "答案", "\n\n"])
def test_a_stop_string_across_tokens_and_bytes(monkeypatch, waits, stop):
    room = 30 - len(stop.encode())
    texts = ["b" * n + stop for n in (0, 1, 2, 3, 4, room)] + [stop[:-1] + "è" + stop]
    late = "b" * (room + 1) + stop
    *ended, last = stopped(monkeypatch, [*texts, late], stop_strings=(stop, "never"))
    assert ended == [(text, "stop_token") for text in texts]
    assert last[1] == "length"


def test_a_stop_string_counts_from_stop_from(monkeypatch, waits):
    found = stopped(monkeypatch, ["abab.ab", "...ab"], stop_strings=("ab",), stop_from=4)
    assert [text for text, _ in found] == ["abab.ab", "...ab"]


@pytest.mark.parametrize("ending", [" ###", "<|over|>", "\n\n"])
def test_a_response_ends_where_the_template_ends_a_turn(monkeypatch, waits, ending):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}" + ending + "{{ '' }}{% endfor %}"
    )
    template += "{{ 'assistant: ' if add_generation_prompt }}"
    ((text, stop),) = stopped(monkeypatch, [f"Yes.{ending}user: Hi"], template)
    assert (text, stop != "length") == ("Yes.", True)
