"""The ways to estimate advantages, which the `advantage` setting chooses from."""

from rlhf_ext.train._estimators._base import Estimator, NoAdvantages
from rlhf_ext.train._estimators._critic import Critic
from rlhf_ext.train._estimators._gae import GAE
from rlhf_ext.train._estimators._groups import GRPO, RLOO

ESTIMATORS: dict[str, type[Estimator]] = {"gae": GAE, "grpo": GRPO, "rloo": RLOO}
