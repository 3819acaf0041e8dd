"""Adapters for other trainers, one module each. Importing this package imports none of them.

The "host" of an adapter is the other trainer, such as verl or TRL. An adapter gives its host's own
results, and hands the host any call that it cannot compute.
"""

from rlhf_ext.integrations._counts import call_counts

__all__ = ["call_counts"]
