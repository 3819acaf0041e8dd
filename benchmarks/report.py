"""Rewrites the marked blocks of the README and the docs, and the plot, from benchmarks/results."""

import re
from pathlib import Path

from benchmarks.tables import BLOCKS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- measured: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def rewritten(text: str) -> str:
    """Returns `text` with each marked block made anew from the stored results."""
    return BLOCK.sub(lambda found: f"{found[1]}{BLOCKS[found[2]]()}\n{found[3]}", text)


def main() -> None:
    from benchmarks.plot import draw  # Only this needs matplotlib.

    for page in PAGES:
        page.write_text(rewritten(page.read_text("utf-8")), "utf-8")
    draw(ROOT / "docs" / "speed.svg")


if __name__ == "__main__":
    main()
