"""Samples from a causal language model of transformers and scores tokens, each prefix once.

What `__all__` lists is public. The trainer and the adapters use the other names.
"""

from rlhf_ext.hf._backbone import sharing as sharing
from rlhf_ext.hf._batch import Batch as Batch
from rlhf_ext.hf._calls import divergence, explain, logprobs, logprobs_and_entropy
from rlhf_ext.hf._config import context_of as context_of
from rlhf_ext.hf._config import media_tokens as media_tokens
from rlhf_ext.hf._config import rope_switch as rope_switch
from rlhf_ext.hf._head import Head as Head
from rlhf_ext.hf._model import Model as Model
from rlhf_ext.hf._passes import read as read
from rlhf_ext.hf._path import Logits as Logits
from rlhf_ext.hf._probe import path_of_lm as path_of_lm
from rlhf_ext.hf._sharding import gathered as gathered
from rlhf_ext.hf._switches import without_cudnn_attention as without_cudnn_attention
from rlhf_ext.hf.sampling import Request as Request
from rlhf_ext.hf.sampling import Samples, sample
from rlhf_ext.hf.sampling import StopRule as StopRule
from rlhf_ext.hf.sampling import TokenText as TokenText
from rlhf_ext.hf.sampling import draw as draw

__all__ = ["Samples", "divergence", "explain", "logprobs", "logprobs_and_entropy", "sample"]
