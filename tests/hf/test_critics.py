"""Values and scores are those of each row alone, with their gradients."""

import copy
from types import SimpleNamespace

import peft
import pytest
import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto import modeling_auto

from rlhf_ext import hf, reference
from tests.hf.families import alone, batch, built, own_logprobs, tiny
from tests.hf.test_logprobs import DEVICES, LONGROPE, assert_close, with_gradients, with_lora
from tests.hf.watching import watching

SWITCHING = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 18}


def critic_of(kind, **options):
    config = tiny(kind, num_labels=1, classifier_dropout=0.0, **options).config
    return AutoModelForTokenClassification.from_config(config).eval()


def classifier_of(kind, labels=2, **options):
    config = tiny(kind, num_labels=labels, **options).config
    return AutoModelForSequenceClassification.from_config(config).eval()


def own_values(per_token, ids, attended, scored):
    """`values` and `final_values`, from a function that gives the value after each of some ids."""
    values, finals = [], []
    for row, seen, wanted in zip(ids, attended.bool(), scored.bool(), strict=True):
        own = per_token(row[seen][None]).flatten()[-int(seen.sum()) :]
        values.append(
            own.new_zeros(len(row)).index_copy(0, seen.nonzero()[1:, 0], own[:-1]) * wanted
        )
        finals.append(own[-1])
    return torch.stack(values), torch.stack(finals)


def head_values(model, head, *given):
    def per_token(ids):
        return head(model(input_ids=ids, output_hidden_states=True).hidden_states[-1])

    return own_values(per_token, *given)


def critic_values(critic, *given):
    return own_values(lambda ids: critic(input_ids=ids).logits, *given)


def own_scores(classifier, ids, attended):
    rows = (row[seen][None] for row, seen in zip(ids, attended.bool(), strict=True))
    return torch.cat([classifier(input_ids=x, attention_mask=x * 0 + 1).logits for x in rows])


def prepared(model, how):
    if how == "recomputing":
        model.train().gradient_checkpointing_enable()
    if how == "hooked":  # The user's own code.
        model.get_input_embeddings().register_forward_hook(lambda *args: 2 * args[2])
    return with_lora(model).eval() if how == "lora" else model


WAYS = [("llama", how) for how in ("plain", "lora", "recomputing", "hooked")]
WAYS += [("gpt2", "plain"), ("bloom", "plain"), ("qwen3_next", "recomputing"), ("phi3", "long")]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "how"), WAYS)
def test_logprobs_and_values(device, kind, how):
    model = prepared(tiny(kind, **SWITCHING if how == "long" else {}), how)
    both, given = torch.nn.ModuleList([model, torch.nn.Linear(32, 1)]), batch(device=device)
    head = both.to(device)[1]
    expected = with_gradients(both, alone(model, *given, 0.7), *head_values(model, head, *given))
    found = hf.logprobs_and_values(model, *given, value_head=head, temperature=0.7)
    assert_close(with_gradients(both, *found), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "how"), WAYS)
def test_values(device, kind, how):
    critic = prepared(critic_of(kind, **SWITCHING if how == "long" else {}), how).to(device)
    given = batch(device=device)
    expected = with_gradients(critic, *critic_values(critic, *given))
    assert_close(with_gradients(critic, *hf.values(critic, *given)), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("padding", [None, 0])
@pytest.mark.parametrize(("kind", "how"), [*WAYS, ("bert", "encoder"), ("roberta", "encoder")])
@pytest.mark.mostly_slow
def test_scores(device, kind, how, padding):
    options = {"long": SWITCHING, "encoder": {"is_decoder": False}}.get(how, {})
    padding = 1 if kind == "roberta" else padding
    classifier = prepared(classifier_of(kind, pad_token_id=padding, **options), how).to(device)
    given, config = batch(device=device)[:2], classifier.config.to_dict()
    expected = with_gradients(classifier, own_scores(classifier, *given))
    assert_close(with_gradients(classifier, hf.scores(classifier, *given)), expected)
    assert classifier.config.to_dict() == config


def test_each_call_runs_the_model_once_on_the_distinct_prefixes():
    ids, attended, scored = batch()
    rows = [row[seen].tolist() for row, seen in zip(ids, attended.bool(), strict=True)]
    prefixes = {tuple(row[: n + 1]) for row in rows for n in range(len(row))}
    for model, call in (
        (
            tiny("llama"),
            lambda m: hf.logprobs_and_values(m, *batch(), value_head=lambda x: x[:, 0]),
        ),
        (critic_of("llama"), lambda m: hf.values(m, ids, attended, scored)),
        (classifier_of("llama"), lambda m: hf.scores(m, ids, attended)),
    ):
        assert "each distinct prefix once" in hf.explain(model)
        with watching(model) as shapes:
            call(model)
        assert shapes == [(1, len(prefixes))]


def test_an_encoder_runs_its_batch_at_once():
    encoder, given = classifier_of("bert", is_decoder=False), batch()[:2]
    assert hf.explain(encoder).endswith("shares no prefixes, as it is not causal.")
    with watching(encoder) as shapes:
        hf.scores(encoder, *given)
    assert shapes == [(13, given[1].sum(1).max())]


def test_a_row_that_ends_in_the_pad_token_is_read_where_the_model_reads_it():
    classifier = classifier_of("llama", pad_token_id=2)
    ids = torch.tensor([[5, 6, 2, 2], [5, 2, 7, 2], [2, 2, 2, 2], [5, 6, 2, 8]])
    assert_close(hf.scores(classifier, ids), own_scores(classifier, ids, torch.ones_like(ids)))


def test_the_dropout_of_a_critics_head_does_not_stop_the_sharing():
    critic = critic_of("llama").train()
    critic.dropout.p = 0.5
    assert "each distinct prefix once" in hf.explain(critic)
    assert not torch.equal(hf.values(critic, *batch())[0], hf.values(critic, *batch())[0])


@pytest.mark.filterwarnings("ignore:Position ids")
def test_a_soft_prompt_reaches_a_classifier():
    config = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)
    classifier = peft.get_peft_model(classifier_of("llama", pad_token_id=0), config).eval()
    expected = with_gradients(classifier, own_scores(classifier, *batch()[:2]))
    assert_close(with_gradients(classifier, hf.scores(classifier, *batch()[:2])), expected)


def test_a_classifier_of_the_users_own_making():
    class Mine(PreTrainedModel):
        def __init__(self):
            super().__init__(PreTrainedConfig())
            self.embed_tokens = torch.nn.Embedding(61, 2)

        def forward(self, input_ids, attention_mask):
            return SimpleNamespace(logits=self.embed_tokens(input_ids).mean(1))  # Padding too.

    classifier, given = Mine(), batch()[:2]
    assert_close(hf.scores(classifier, *given), own_scores(classifier, *given))


def test_a_float32_head_on_a_bfloat16_model():
    model, head = tiny("llama").bfloat16(), torch.nn.Linear(32, 1)
    found = hf.logprobs_and_values(model, *batch(), value_head=head)
    assert {x.dtype for x in found} == {torch.float32}
    exact = head_values(copy.deepcopy(model).float(), head, *batch())
    own = head_values(model, lambda x: head(x.float()), *batch())
    assert (found[1] - exact[0]).norm() < 1.1 * (own[0] - exact[0]).norm()


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (3, 5)])
def test_rows_with_no_tokens_have_values_of_0(shape):
    model, critic, ids = tiny("llama"), critic_of("llama"), torch.ones(shape, dtype=torch.long)
    head = torch.nn.Linear(32, 1)
    shared = hf.logprobs_and_values(model, ids, 0 * ids, value_head=head)[1:]
    for values, finals in (shared, hf.values(critic, ids, 0 * ids)):
        assert_close((values, finals), (torch.zeros(shape), torch.zeros(len(ids))))
        values.sum().backward()
    assert not any(w.grad.any() for m in (model.model, head, critic) for w in m.parameters())


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_the_scores_of_no_rows(kind):
    classifier = classifier_of(kind, **{"is_decoder": False} if kind == "bert" else {})
    found = hf.scores(classifier, torch.ones(0, 5).long())
    assert found.shape == (0, 2)
    found.sum().backward()
    assert not any(w.grad.any() for w in classifier.parameters())


@pytest.mark.parametrize("fused", [True, False])
def test_heads_that_are_padded_to_different_sizes(fused):
    model, teacher, given = tiny("llama", vocab_size=64), tiny("gpt2", vocab_size=70), batch()
    model = model if fused else with_lora(model, target_modules=["lm_head"])
    with pytest.raises(ValueError, match=r"have 64 and 70 ids.*pass vocab_size"):
        hf.divergence(model, teacher, *given)
    with pytest.raises(ValueError, match="vocab_size must be at most model's 64, got 65"):
        hf.divergence(model, teacher, *given, vocab_size=65)
    ours, theirs = (own_logprobs(m, *given)[..., :61] for m in (model, teacher))
    expected = with_gradients(model, reference.token_divergence(ours, theirs.detach()))
    found = hf.divergence(model, teacher, *given, vocab_size=61)
    assert_close(with_gradients(model, found), expected)


IDS = torch.ones(2, 5).long()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: hf.values(tiny("llama"), IDS), "critic must be a model with a head for class"),
        (lambda: hf.values(classifier_of("llama", 1), IDS), "must be a ...ForTokenClassification"),
        (lambda: hf.values(critic_of("bert", is_decoder=False), IDS), "critic must be causal"),
        (lambda: hf.scores(critic_of("llama"), IDS), "must be a ...ForSequenceClassification"),
        (lambda: hf.scores(tiny("llama").model, IDS), "with a head for classification"),
        (lambda: hf.scores("gpt2", IDS), "classifier must be a loaded classifier"),
        (lambda: hf.scores(classifier_of("llama"), [[1]]), "input_ids must be a tensor"),
        (lambda: hf.scores(classifier_of("llama"), IDS, IDS.tril(-1)), "row 0 has none"),
        (lambda: hf.scores(classifier_of("bert"), 61 * IDS), "from 0 to 60"),
        (lambda: hf.logprobs_and_values(tiny("llama"), IDS, value_head=None), "must be callable"),
        (lambda: hf.logprobs_and_values(tiny("llama"), IDS, value_head=abs), r"got \[10, 32\]"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_a_critic_with_two_labels_is_refused():
    critic = AutoModelForTokenClassification.from_config(tiny("llama").config)
    with pytest.raises(ValueError, match="critic must have num_labels=1, got 2"):
        hf.values(critic, IDS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    sorted(
        modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.keys()
        & modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    ),
)
@torch.no_grad()
def test_each_type_of_classifier(kind):
    try:
        config = built(kind)[0].config
        classifier = AutoModelForSequenceClassification.from_config(config).eval()
        expected = own_scores(classifier, *batch()[:2])
    except Exception as error:
        pytest.skip(f"no tiny one runs: {error!r:.80}")
    torch.testing.assert_close(hf.scores(classifier, *batch()[:2]), expected, rtol=1e-4, atol=1e-4)
