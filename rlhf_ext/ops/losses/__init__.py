"""Per-token losses: a file for each, over one reduction."""

from rlhf_ext.ops.losses._cispo import cispo_loss
from rlhf_ext.ops.losses._declaration import LOSSES
from rlhf_ext.ops.losses._dppo import dppo_loss
from rlhf_ext.ops.losses._importance_weights import importance_weights
from rlhf_ext.ops.losses._kl import ESTIMATORS, check_not_swapped, estimate_kl, masked_kl
from rlhf_ext.ops.losses._masked_reduce import masked_reduce, unchanged_terms
from rlhf_ext.ops.losses._ppo import gspo_loss, ppo_loss
from rlhf_ext.ops.losses._reduction import check_reduction
from rlhf_ext.ops.losses._run import run_loss
from rlhf_ext.ops.losses._sapo import sapo_loss
from rlhf_ext.ops.losses._value import value_loss
