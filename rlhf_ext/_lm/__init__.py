"""The code that uses transformers: loading, tokenising, sampling, log-probs and classifiers."""

from rlhf_ext._lm._classifier import SENTIMENT, Classifier
from rlhf_ext._lm._episodes import by_length
from rlhf_ext._lm._loading import (
    default_model,
    export,
    load,
    load_causal_lm,
    load_tokenizer,
    quietly,
    trainable,
)
from rlhf_ext._lm._model import LanguageModel, PolicyOutput
from rlhf_ext._lm._rewards import Reward, scores_of
from rlhf_ext._lm._sampling import Sample, Sampler
from rlhf_ext._lm._sources import load_scorer, prompt_reader
from rlhf_ext._lm._supervised import (
    SupervisedSettings,
    SupervisedTrainer,
    book_examples,
    completion_examples,
)
from rlhf_ext._lm._text import TextCodec, as_prompts, cut, uses_chat
from rlhf_ext._lm._text_sampler import SampledText, TextSampler

__all__ = [
    "SENTIMENT",
    "Classifier",
    "LanguageModel",
    "PolicyOutput",
    "Reward",
    "Sample",
    "SampledText",
    "Sampler",
    "SupervisedSettings",
    "SupervisedTrainer",
    "TextCodec",
    "TextSampler",
    "as_prompts",
    "book_examples",
    "by_length",
    "completion_examples",
    "cut",
    "default_model",
    "export",
    "load",
    "load_causal_lm",
    "load_scorer",
    "load_tokenizer",
    "prompt_reader",
    "quietly",
    "scores_of",
    "trainable",
    "uses_chat",
]
