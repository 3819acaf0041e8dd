"""Reward models, and their training on labels."""

from rlhf_ext.feedback._reward._fitting import (
    RewardSettings,
    Samples,
    SplitLabels,
    described,
    fit,
    preset_batch_size,
    starting_samples,
)
from rlhf_ext.feedback._reward._model import RewardModel, as_trained, load_reward, named_reward
