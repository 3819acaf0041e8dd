"""Ops over the vocabulary, from hidden states, that never hold all the logits.

`_tiles` is the driver, which applies a formula to each tile of logits, in the sizes that `_plan`
gives. `_ways` has a class for each way to the gradients. `_run` joins them to autograd, and
`_traced` to torch.compile. An op, such as `_logprobs`, is a formula and a public function.
"""

from rlhf_ext.ops.output_layer._centring import logits_function
from rlhf_ext.ops.output_layer._divergence import divergence_and_entropy, linear_divergence
from rlhf_ext.ops.output_layer._logprobs import linear_logprobs, linear_logprobs_and_entropy
from rlhf_ext.ops.output_layer._products import product_dtype
