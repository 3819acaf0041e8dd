"""The ops of one step of decoding: linear layers on few rows, attention, and the draw."""

from rlhf_ext.ops.decoding._attention import WIDEST_HEAD, decode_attention
from rlhf_ext.ops.decoding._linear import few_rows_linear, suits_few_rows
from rlhf_ext.ops.decoding._tokens import sample_tokens
