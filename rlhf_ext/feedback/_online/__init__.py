"""Learning the reward during PPO: labels are collected, and the reward model trained again."""

from rlhf_ext.feedback._online._collector import LabelCollector
from rlhf_ext.feedback._online._learned import FILES, OnlineReward
from rlhf_ext.feedback._online._schedule import OnlineSettings, preset_values
