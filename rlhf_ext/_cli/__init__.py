"""The command line, a module to a command."""

from rlhf_ext._cli._main import main

__all__ = ["main"]
