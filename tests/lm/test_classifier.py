import pytest
import torch

from rlhf_ext._lm import SENTIMENT, Classifier
from rlhf_ext.train import PPOConfig
from tests.batches import assert_within
from tests.train import toys
from tests.train.toys import BAD, CAT, GOOD, THE


@pytest.mark.parametrize(
    ("labels", "label", "index"),
    [
        (["LABEL_0"], None, 0),
        (["LABEL_0", "LABEL_1"], None, 1),
        (["Positive", "neutral", "negative"], None, 0),
        (["joy", "anger", "fear"], "anger", 1),
    ],
)
def test_the_score_is_the_log_odds_or_the_lone_output(labels, label, index):
    model = toys.classifier(labels)
    reward = Classifier(model, toys.tokenizer(), PPOConfig(micro_batch_size=2), label)
    found = reward(["the cat", "the", "cat"], [" bad bad good", "", " good"])
    for score, ids in zip(found, [[THE, CAT, BAD, BAD, GOOD], [THE], [CAT, GOOD]], strict=True):
        logits = model(torch.tensor([ids])).logits[0].detach().double()
        assert_within(
            score, logits[0] if len(labels) == 1 else logits.softmax(0)[index].logit(), 1e-5
        )


def test_a_label_is_not_guessed():
    with pytest.raises(ValueError, match="reward_label must be one of joy, anger, got none"):
        Classifier(toys.classifier(["joy", "anger"]), toys.tokenizer(), PPOConfig())


def test_a_chat_is_scored_as_two_turns():
    tokenizer = toys.tokenizer()
    reward = Classifier(toys.classifier(["x"]), tokenizer, PPOConfig(), chat=True)
    assert reward.encode("cat", "good") == [CAT, GOOD]
    tokenizer.chat_template = "{% for turn in messages %}the {{ turn.content }} {% endfor %}"
    reward = Classifier(reward.model, tokenizer, PPOConfig(), chat=True)
    assert reward.encode("cat", "good") == [THE, CAT, THE, GOOD]


@pytest.mark.slow
@pytest.mark.download
def test_the_sentiment_of_a_text_does_not_depend_on_its_batch():
    reward = Classifier.named(SENTIMENT, torch.device("cpu"), PPOConfig(), None, False)
    alone = reward(["It was"], [" wonderful."])
    together = reward(["It was", "It was"], [" wonderful.", " truly and utterly awful."])
    assert alone[0] > 5
    assert abs(together[0] - alone[0]) < 1e-3
    assert together[1] < -5
    # Past the classifier's length, it is the prompt that gets cut.
    good, bad = reward(["the day " * 400 + "was"] * 2, [" wonderful.", " awful."])
    assert good > bad + 1
