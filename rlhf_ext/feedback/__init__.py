"""Learning from preferences, after Ziegler et al. 2019: reward models, labels and evaluation.

Most of it is used through the command line. See docs/feedback.md.
"""

from rlhf_ext.feedback._reward import load_reward

__all__ = ["load_reward"]
