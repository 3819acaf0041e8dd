"""Runs models of transformers for samples, log-probs, values and scores, each prefix once.

What `__all__` lists is public. The trainer and the adapters use the other names.
"""

from rlhf_ext.hf._backbone import sharing as sharing
from rlhf_ext.hf._batch import Batch as Batch
from rlhf_ext.hf._calls import (
    divergence,
    explain,
    logprobs,
    logprobs_and_entropy,
    logprobs_and_values,
    scores,
    values,
)
from rlhf_ext.hf._classifiers import classifier_sharing as classifier_sharing
from rlhf_ext.hf._config import context_of as context_of
from rlhf_ext.hf._config import media_tokens as media_tokens
from rlhf_ext.hf._config import rope_switch as rope_switch
from rlhf_ext.hf._micro_batches import batches_of_rows as batches_of_rows
from rlhf_ext.hf._micro_batches import micro_batches
from rlhf_ext.hf._model import Model as Model
from rlhf_ext.hf._outputs import final_states as final_states
from rlhf_ext.hf._outputs import path_with_a_head as path_with_a_head
from rlhf_ext.hf._outputs import token_outputs as token_outputs
from rlhf_ext.hf._path import Logits as Logits
from rlhf_ext.hf._probe import path_of_lm as path_of_lm
from rlhf_ext.hf._sharding import gathered as gathered
from rlhf_ext.hf._switches import without_cudnn_attention as without_cudnn_attention
from rlhf_ext.hf._teacher import TeacherOutputs as TeacherOutputs
from rlhf_ext.hf.sampling import Answer as Answer
from rlhf_ext.hf.sampling import Drawn as Drawn
from rlhf_ext.hf.sampling import Request as Request
from rlhf_ext.hf.sampling import Samples, sample
from rlhf_ext.hf.sampling import StopRule as StopRule
from rlhf_ext.hf.sampling import TokenText as TokenText
from rlhf_ext.hf.sampling import Turns as Turns
from rlhf_ext.hf.sampling import draw as draw
from rlhf_ext.hf.sampling import why_not_sampled as why_not_sampled

__all__ = [
    "Samples",
    "divergence",
    "explain",
    "logprobs",
    "logprobs_and_entropy",
    "logprobs_and_values",
    "micro_batches",
    "sample",
    "scores",
    "values",
]
