"""A thin PPO trainer for causal language models, after Ziegler et al. 2019."""

from rlhf_ext.train._agent import Agent as Agent
from rlhf_ext.train._config import PPOConfig
from rlhf_ext.train._ppo import PPOTrainer
from rlhf_ext.train._rollout import Rollout

__all__ = ["PPOConfig", "PPOTrainer", "Rollout"]
