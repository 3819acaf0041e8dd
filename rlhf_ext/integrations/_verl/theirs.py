"""verl's own functions, with the fingerprints of the tested release."""

import importlib

from rlhf_ext.integrations._host import Host

HOST = Host("verl", "verl", "0.9.1")
ALGORITHMS, FUNCTIONAL = "verl.trainer.ppo.core_algos", "verl.utils.torch_functional"
CORRECTION = "verl.trainer.ppo.rollout_corr_helper"
FUSED = "verl.utils.experimental.torch_functional"
THEIRS = HOST.load(
    {
        f"{ALGORITHMS}:compute_gae_advantage_return": "c52cc8d3",
        f"{ALGORITHMS}:compute_policy_loss_vanilla": "109e4462",
        f"{ALGORITHMS}:compute_value_loss": "7baa1869",
        f"{ALGORITHMS}:agg_loss": "ed34ebc9",
        f"{ALGORITHMS}:kl_penalty": "1c534fc7",
        f"{ALGORITHMS}:kl_penalty_forward": "26753fcc",
        f"{FUNCTIONAL}:logprobs_from_logits": "24c74fca",
        f"{FUNCTIONAL}:logprobs_from_logits_v2": "6de43bc2",
        f"{FUNCTIONAL}:logprobs_from_logits_flash_attn": "48203bb7",
        f"{FUNCTIONAL}:clip_by_value": "66a3bd31",
        f"{FUNCTIONAL}:masked_sum": "5844cc93",
        f"{FUNCTIONAL}:masked_mean": "77c2b6dd",
        f"{FUNCTIONAL}:masked_var": "9542bef8",
        f"{FUNCTIONAL}:masked_whiten": "b9f6543e",
    }
)
THEIRS |= HOST.load(
    {
        f"{ALGORITHMS}:compute_policy_loss_gspo": "c30bea3c",
        f"{ALGORITHMS}:compute_policy_loss_cispo": "546e7d35",
        f"{ALGORITHMS}:compute_policy_loss_sapo": "2687dd47",
        f"{ALGORITHMS}:compute_policy_loss_dppo_tv": "84a8b1c0",
        f"{ALGORITHMS}:compute_policy_loss_dppo_kl": "33031a59",
        f"{ALGORITHMS}:compute_grpo_outcome_advantage": "5a4136fb",
        f"{ALGORITHMS}:compute_rloo_outcome_advantage": "97df17cf",
        f"{CORRECTION}:compute_rollout_correction_weights": "83aed6a5",
        f"{FUSED}:FusedLinearForPPO.forward": "c973839d",
        f"{FUSED}:FusedLinearForPPOFunction.forward": "263bada3",
        f"{FUSED}:FusedLinearForPPOFunction.backward": "10d85682",
        f"{FUSED}:_fused_linear_for_ppo_fwd": "8750da00",
        f"{FUSED}:_fused_linear_for_ppo_bwd": "f0c5755c",
    },
    optional=True,
)
algorithms, functional = map(importlib.import_module, (ALGORITHMS, FUNCTIONAL))
