"""Draws responses from a transformers model, reading and keeping each distinct prefix once.

`_drawing` picks the cache of a call: ours, in `_shared`, or that of the model, in `_own`. Each
has a loop that runs the model by a `Runner`, and hands its logits to `Responses`, which draws.
"""

from rlhf_ext.hf.sampling._call import Samples, sample
from rlhf_ext.hf.sampling._drawing import Request, draw, ready, why_not_sampled
from rlhf_ext.hf.sampling._responses import Drawn
from rlhf_ext.hf.sampling._stopping import StopRule
from rlhf_ext.hf.sampling._text import TokenText
from rlhf_ext.hf.sampling._trial import decoding_of
from rlhf_ext.hf.sampling._turns import Answer, Turns
