"""C++ and CUDA kernels for RL fine-tuning of language models."""

from rlhf_ext import ops, reference
from rlhf_ext._adaptive_kl import AdaptiveKL
from rlhf_ext._version import __version__
from rlhf_ext.ops import *  # noqa: F403

__all__ = ["AdaptiveKL", "__version__", "reference"]
__all__ += ops.__all__
