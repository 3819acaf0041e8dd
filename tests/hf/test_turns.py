"""A row that pauses for an answer goes on as if its whole history had been its prompt."""

import collections
import random
from itertools import chain

import pytest
import torch

from rlhf_ext import hf
from rlhf_ext.hf.sampling import _shared
from tests.hf.families import VOCABULARY, alone, prompts, tiny
from tests.hf.test_logprobs import DEVICES, LONGROPE
from tests.hf.test_sample import assert_close, replays, traced, waits  # noqa: F401
from tests.hf.watching import watching

ENDS, LIMIT = range(3, 18), 24  # About one token in four ends a reply.


class Answering:
    """Answers by the row and the turn alone. With `at_once`, only that many rows at a time."""

    def __init__(self, at_once=None):
        self.replies, self.given = collections.defaultdict(list), collections.defaultdict(list)
        self._paused, self._at_once = [], at_once

    def on_reply(self, row, ids):
        self.replies[row].append(ids)
        self._paused += [row] * bool(row % 5)
        return bool(row % 5)

    def answers(self):
        rows = self._paused[: self._at_once]
        del self._paused[: self._at_once]
        return {row: self._answer(row) for row in rows}

    def _answer(self, row):
        turn, own = len(self.replies[row]), random.Random(f"{row} {len(self.replies[row])}")
        if row % 5 == 1 and turn == 2:
            return None
        self.given[row].append(own.choices(range(VOCABULARY), k=own.choice([0, 1, 2, 5])))
        return hf.Answer(self.given[row][-1], is_last=row % 5 == 2 and turn == 3)


def drawn_by(model, turns, device="cpu", **options):
    seeds = [str(row) for row in range(20)]
    rule = options.pop("rule", hf.StopRule(ENDS, {}, None))
    request = hf.Request(
        max_new_tokens=LIMIT, rule=rule, num_samples=4, seeds=seeds, turns=turns, **options
    )
    return hf.draw(hf.Model(model), hf.Batch(*prompts(device), None), request)


def whole(drawn):
    ids, attended = (x.repeat_interleave(4, 0) for x in prompts(drawn.tokens.device))
    parts = (ids, drawn.tokens), (attended.bool(), drawn.attended), (attended < 0, drawn.mask)
    return [torch.cat(pair, 1) for pair in parts]


def assert_as_alone(model, drawn):
    with torch.no_grad():
        assert_close(drawn.logprobs, alone(model, *whole(drawn))[:, -drawn.tokens.shape[1] :])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {}),
        ("gemma2", {"attn_logit_softcapping": 1.5}),  # A window.
        ("lfm2", {}),
        ("mamba", {}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 18}),
    ],
)
def test_logprobs_and_values_are_those_of_whole_rows(device, kind, options):
    model, head = tiny(kind, **options).to(device), torch.nn.Linear(32, 1, device=device)
    drawn = drawn_by(model, Answering(), device, value_head=head)
    assert_as_alone(model, drawn)
    assert 0 < drawn.truncated.sum() < 20
    if kind != "phi3":  # Past LongRoPE's switch, only the log-probs are computed again.
        _, values, final_values = hf.logprobs_and_values(model, *whole(drawn), value_head=head)
        assert_close(drawn.values, values[:, -drawn.tokens.shape[1] :])
        assert_close(drawn.final_values, final_values * drawn.truncated)


def test_a_row_is_its_replies_and_their_answers(waits):  # noqa: F811
    drawn = drawn_by(tiny("llama"), turns := Answering())
    kinds = collections.Counter()
    for row, (tokens, attended, mask) in enumerate(zip(*drawn[:3], strict=True)):
        replies, given = turns.replies[row], turns.given[row]
        assert all(ids[-1] in ENDS and {*ids[:-1]}.isdisjoint(ENDS) for ids in replies)
        assert tokens[mask].tolist()[: sum(map(len, replies))] == [*chain(*replies)]
        read = tokens[attended & ~mask].tolist()
        assert read == [*chain(*given)][: len(read) if attended.sum() == LIMIT else None]
        has_ended = len(replies) > len(given)
        assert drawn.truncated[row] != has_ended
        kinds["ended" if has_ended else "full" if attended.sum() == LIMIT else "last turn"] += 1
    assert len(kinds) == 3
    assert any(len(own[0]) == 1 and own[1:] for own in turns.replies.values())


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
@pytest.mark.parametrize(("max_rows", "at_once"), [(1, None), (3, None), (7, 2), (None, 1)])
def test_neither_the_batches_nor_late_answers_change_a_row(waits, kind, max_rows, at_once):  # noqa: F811
    model = tiny(kind)
    found = drawn_by(model, Answering(at_once), max_rows=max_rows)
    assert_close(found, drawn_by(model, Answering()))


def test_each_token_is_read_once(monkeypatch):
    monkeypatch.setattr(_shared, "_ANSWER_TOKENS", 3)
    hf.explain(model := tiny("llama"))
    with watching(model) as shapes:
        drawn = drawn_by(model, Answering())
    assert_as_alone(model, drawn)
    # A row's last token is not read, and nor is an answer that nothing follows.
    last_written = (drawn.mask * torch.arange(drawn.mask.shape[1])).amax(1)
    assert sum(shape.numel() for shape in shapes[1:]) == last_written.sum()


def test_under_a_graph(replays, monkeypatch):  # noqa: F811
    monkeypatch.setattr(_shared, "capture", traced)
    model = tiny("llama", layers=1)
    assert_as_alone(model, drawn_by(model, Answering()))
    assert any(step.is_replaying for step in replays)


def test_the_cuda_kernels_in_the_emulation(emulated):
    model = tiny("llama", layers=1)
    request = hf.Request(
        max_new_tokens=9, rule=hf.StopRule(range(40), {}, None), turns=Answering(), seeds="abcde"
    )
    drawn = hf.draw(hf.Model(model), hf.Batch(*prompts(), None), request)
    ids, attended = prompts()
    rows = (ids, drawn.tokens), (attended.bool(), drawn.attended), (attended < 0, drawn.mask)
    assert (drawn.attended & ~drawn.mask).any()
    assert_close(drawn.logprobs, alone(model, *(torch.cat(x, 1) for x in rows))[:, ids.shape[1] :])
