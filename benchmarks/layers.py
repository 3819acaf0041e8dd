"""The contenders of `benchmarks.output_layer`: each package's way from hidden states to a result.

One for log-probs takes `(hidden, weight, tokens, support)`. One for a divergence takes `(hidden,
weight, teacher_hidden, teacher_weight)` and a `kind`. It gives the mean, as Liger's does.
"""

import importlib.util
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import rlhf_ext
from benchmarks.recording import DEVICE
from rlhf_ext._bench.contenders import EAGER, OURS

TRL, LIGER, TORCH = "TRL", "Liger", "linear_cross_entropy"
PACKAGES = {TRL: "trl", LIGER: "liger_kernel"}
BETAS = {"reverse_kl": 1.0, "forward_kl": 0.0, "jsd": 0.5}  # As the peers name the kinds.
Layers = dict[str, Callable[..., Tensor]]


def installed(name: str) -> bool:
    return name not in PACKAGES or importlib.util.find_spec(PACKAGES[name]) is not None


def of_logprobs(with_support: bool) -> Layers:
    def ours(hidden: Tensor, weight: Tensor, tokens: Tensor, support: Tensor | None) -> Tensor:
        return rlhf_ext.linear_logprobs(hidden, weight, tokens, support=support, allow_sync=True)

    def unfused(hidden: Tensor, weight: Tensor, tokens: Tensor, support: Tensor | None) -> Tensor:
        logits = F.linear(hidden, weight)
        if support is not None:  # The token is the support's first id.
            return logits.gather(1, support).float().log_softmax(1)[:, 0]
        return -F.cross_entropy(logits.float(), tokens, reduction="none")

    def trls(hidden: Tensor, weight: Tensor, tokens: Tensor, support: Tensor | None) -> Tensor:
        from trl.kernels import ChunkedLogProbFunction
        from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as chunk

        options = (1.0, chunk, None, 1.0, (), support)
        return ChunkedLogProbFunction.apply(hidden, weight, None, tokens, *options)[0]

    def ligers(hidden: Tensor, weight: Tensor, tokens: Tensor, _: None) -> Tensor:
        if DEVICE.type == "cpu":  # That of its chunked GRPO loss, which needs no Triton.
            from liger_kernel.chunked_loss import fused_linear_ppo as chunked

            options = None, 1.0, chunked._SELECTIVE_LOGPROB_VOCAB_CHUNK_SIZE
            return chunked._ChunkedSelectiveLogProbFunction.apply(hidden, weight, tokens, *options)
        from liger_kernel.ops import fused_linear_scaled_cross_entropy as fused

        return -fused.LigerFusedLinearScaledCrossEntropyFunction.apply(hidden, weight, tokens)

    def torchs(hidden: Tensor, weight: Tensor, tokens: Tensor, _: None) -> Tensor:
        chunked = torch.nn.LinearCrossEntropyOptions()
        return -F.linear_cross_entropy(hidden, weight, tokens, reduction="none", options=chunked)

    found: Layers = {OURS: ours, EAGER: unfused, TRL: trls}
    if not with_support:
        found |= {LIGER: ligers} | ({TORCH: torchs} if hasattr(F, "linear_cross_entropy") else {})
    return {name: layer for name, layer in found.items() if installed(name)}


def of_divergences() -> Layers:
    def ours(*layers: Tensor, kind: str) -> Tensor:
        return rlhf_ext.linear_divergence(*layers, kind=kind, allow_sync=True).mean()

    def unfused(*layers: Tensor, kind: str) -> Tensor:
        log_p, log_q = (F.linear(*layers[i : i + 2]).float().log_softmax(1) for i in (0, 2))

        def kl(first: Tensor, second: Tensor) -> Tensor:
            return F.kl_div(second, first, reduction="batchmean", log_target=True)

        if kind != "jsd":
            return kl(log_p, log_q) if kind == "reverse_kl" else kl(log_q, log_p)
        log_m = torch.logaddexp(log_p, log_q) - math.log(2)
        return (kl(log_p, log_m) + kl(log_q, log_m)) / 2

    def trls(*layers: Tensor, kind: str) -> Tensor:
        from trl.kernels.chunked_divergence import ChunkedDivergenceFunction as Function

        return Function.apply(*layers[:2], None, *layers[2:], None, BETAS[kind])[0].mean()

    def ligers(*layers: Tensor, kind: str) -> Tensor:
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

        labels = layers[0].new_zeros(len(layers[0]), dtype=torch.int64)
        return LigerFusedLinearJSDLoss(0.0, 1.0, BETAS[kind])(*layers, labels)

    found: Layers = {OURS: ours, EAGER: unfused, TRL: trls, LIGER: ligers}
    return {name: layer for name, layer in found.items() if installed(name)}
