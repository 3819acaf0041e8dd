"""The command line, with one module for each command."""

from rlhf_ext._cli._main import main
