"""The code that uses transformers: loading, tokenising, sampling, log-probs and classifiers."""

from rlhf_ext._lm.generation._completion import Completion, Outcome
from rlhf_ext._lm.generation._external import Generate
from rlhf_ext._lm.generation._generator import stop_rule
from rlhf_ext._lm.generation._sampler import Dialogues, Sample, Sampler
from rlhf_ext._lm.generation._text_sampler import SampledText, TextSampler
from rlhf_ext._lm.models._adapters import LORA_ALPHA, add_adapter, effective_weights, with_adapter
from rlhf_ext._lm.models._episodes import Episodes, padded
from rlhf_ext._lm.models._frozen import FrozenCopy
from rlhf_ext._lm.models._loading import (
    default_model,
    load_causal_lm,
    load_tokenizer,
    trainable,
    widen,
)
from rlhf_ext._lm.models._model import LanguageModel, PolicyOutput
from rlhf_ext._lm.models._running import layers_of
from rlhf_ext._lm.models._saving import check_can_export, check_can_save, export, write_model
from rlhf_ext._lm.models._teacher import Teacher
from rlhf_ext._lm.rewards._calling import Reward, copied
from rlhf_ext._lm.rewards._classifier import SENTIMENT, STORED, Classifier
from rlhf_ext._lm.rewards._heads import load_with_one_output
from rlhf_ext._lm.rewards._sources import load_scorers, prompt_reader, short_name
from rlhf_ext._lm.rewards._ties import is_rounding
from rlhf_ext._lm.rewards._weighted import Rewards, Scores
from rlhf_ext._lm.supervised._examples import (
    Example,
    ExampleFormat,
    book_examples,
    completion_examples,
)
from rlhf_ext._lm.supervised._trainer import SupervisedSettings, SupervisedTrainer
from rlhf_ext._lm.text._chat import uses_chat
from rlhf_ext._lm.text._codec import TextCodec, cut
from rlhf_ext._lm.text._dialogue import DialogueFormat, Reply
