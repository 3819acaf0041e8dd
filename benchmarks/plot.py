"""The README's plot: how many times as long each rival takes as rlhf_ext."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.tables import fastest_peer, find, load, median, ratio
from rlhf_ext._bench.contenders import CHUNKED, COMPILED, EAGER

PLOTTED = [
    ("scans", "gae", (64, 1024)),
    ("scans", "rollout_gae", (2048, 64)),
    ("losses", "ppo_loss", (256, 4096)),
    ("losses", "masked_kl", (256, 4096)),
    ("vocabulary", "token_logprobs_and_entropy", (1024, 50_257)),
]
PEER = "the fastest other library"
# Okabe and Ito's colours, which stay apart under colour blindness.
RIVALS = {
    EAGER: ("eager PyTorch", "#0072b2"),
    PEER: (PEER, "#e69f00"),
    COMPILED: (COMPILED, "#009e73"),
    CHUNKED: ("our best plain PyTorch", "#cc79a7"),
}


def draw(path: Path) -> None:
    """Draws the plot from the stored results, and saves it to `path`."""
    figure = Figure(figsize=(8.5, 4.6), layout="constrained")
    axes, y, middles, labels = figure.subplots(), 0.0, [], []
    for table, op, shape in PLOTTED:
        result, top = find(table, op, shape), y
        for rival, (label, colour) in RIVALS.items():
            name = fastest_peer(result) if rival == PEER else rival
            if name not in result["contenders"]:
                continue
            times = median(result, name) / median(result)
            bar = axes.barh(y, times - 1, 0.85, 1, color=colour, label=None if middles else label)
            note = f" ({name})" if rival == PEER else ""
            axes.bar_label(bar, [ratio(result, name) + note], padding=3, fontsize=8)
            y += 1
        middles.append((top + y - 1) / 2)
        sizes = " x ".join(f"{size:,}" for size in shape)
        labels.append(f"{op}\n{sizes}{', with backward' * result['backward']}")
        y += 0.8

    machine = load("speed-cpu")["machine"]
    axes.set_xlabel(
        "times as long as rlhf_ext, on {threads} threads of an {cpu} (log scale)".format(**machine)
    )
    axes.set_xscale("log")
    axes.set_xlim(1, 3 * axes.get_xlim()[1])
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_yticks(middles, labels, fontsize=9)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False, fontsize=9)
    # The same data then make the same file.
    with matplotlib.rc_context({"svg.hashsalt": "rlhf_ext", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
