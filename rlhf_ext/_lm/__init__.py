"""The code that uses transformers: loading, tokenising, sampling, log-probs and classifiers."""

from rlhf_ext._lm._adapters import add_adapter, effective_weights, with_adapter
from rlhf_ext._lm._chat import uses_chat
from rlhf_ext._lm._classifier import SENTIMENT, STORED, Classifier
from rlhf_ext._lm._episodes import Episodes, by_length
from rlhf_ext._lm._frozen import FrozenCopy
from rlhf_ext._lm._heads import load_with_one_output
from rlhf_ext._lm._loading import default_model, load_causal_lm, load_tokenizer, trainable, widen
from rlhf_ext._lm._model import LanguageModel, PolicyOutput
from rlhf_ext._lm._rewards import Reward, columns_for, scores_of, with_all_columns
from rlhf_ext._lm._running import layers_of
from rlhf_ext._lm._sampling import Sample, Sampler
from rlhf_ext._lm._saving import check_can_export, check_can_save, export, write_model
from rlhf_ext._lm._sources import load_scorer, prompt_reader
from rlhf_ext._lm._supervised import (
    ExampleFormat,
    SupervisedSettings,
    SupervisedTrainer,
    book_examples,
    completion_examples,
)
from rlhf_ext._lm._text import TextCodec, cut
from rlhf_ext._lm._text_sampler import SampledText, TextSampler

__all__ = [
    "SENTIMENT",
    "STORED",
    "Classifier",
    "Episodes",
    "ExampleFormat",
    "FrozenCopy",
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
    "add_adapter",
    "book_examples",
    "by_length",
    "check_can_export",
    "check_can_save",
    "columns_for",
    "completion_examples",
    "cut",
    "default_model",
    "effective_weights",
    "export",
    "layers_of",
    "load_causal_lm",
    "load_scorer",
    "load_tokenizer",
    "load_with_one_output",
    "prompt_reader",
    "scores_of",
    "trainable",
    "uses_chat",
    "widen",
    "with_adapter",
    "with_all_columns",
    "write_model",
]
