"""Comparing two models: win rate, score, KL and measures of summaries."""

from rlhf_ext.feedback._evaluation._frontier import frontier
from rlhf_ext.feedback._evaluation._pair import ModelPair, win_rate
from rlhf_ext.feedback._evaluation._printing import printed
from rlhf_ext.feedback._evaluation._summaries import lead_3, summary_measures
