"""Finds which of the installed TRL's trainers a patch reaches, without importing them."""

import re
from collections.abc import Collection
from pathlib import Path

from rlhf_ext.integrations._trl_layer import NOT_OFFERED


def reached(folder: Path, functions: Collection[str], has_layer: bool) -> str:
    """Names the trainers in TRL's `folder` that call `functions`, or our output layer."""
    usual, partly, experimental = list[str](), list[str](), list[str]()
    for path in sorted(folder.rglob("*_trainer.py")):
        source = path.read_text("utf-8")
        names = re.findall(r"^class ([A-Z]\w*Trainer)\(", source, re.MULTILINE)
        fused = has_layer and re.search(r"^ +add_fused_lm_head\(", source, re.MULTILINE)
        if fused and any(f'"{output}"' in source for output in NOT_OFFERED):
            partly += names * ("add_fused_lm_head(self.ref_model" in source)
        elif fused or any(f" {name}(" in source for name in functions):
            (experimental if "experimental" in path.relative_to(folder).parts else usual).extend(
                names
            )
    parts = {"": usual, "the reference model of ": partly, "the experimental ": experimental}
    return "; ".join(label + ", ".join(n) for label, n in parts.items() if n) or "no trainer"
