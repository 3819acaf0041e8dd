"""Comparing two models: win rate, score, KL and measures of summaries."""

from rlhf_ext.feedback._evaluation._frontier import frontier
from rlhf_ext.feedback._evaluation._pair import ModelPair
from rlhf_ext.feedback._evaluation._printing import printed
from rlhf_ext.feedback._evaluation._summaries import lead_3, summary_measures
from rlhf_ext.feedback._evaluation._win_rate import win_rate, win_rate_by_scores
