"""Draws the README's chart from the first table of docs/performance.md."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[2] / "docs"
NOT_PEERS = ("workload", "shapes", "tracekiln", "limit")


def rows() -> list[dict[str, str]]:
    lines = (DOCS / "performance.md").read_text().split("\n|", 1)[1].split("\n\n", 1)[0].splitlines()
    header, _, *body = ([cell.strip(" *") for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(header, cells, strict=True)) for cells in body]


def main() -> None:
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 9})
    names, ratios, labels = [], [], []
    for row in rows():
        if peers := [(float(cell), peer) for peer, cell in row.items() if cell and peer not in NOT_PEERS]:
            ratio, peer = min(peers)
            names.append(f"{row['workload']}, {row['shapes']}")
            ratios.append(ratio)
            labels.append(f"{ratio:.2f}  {peer}")
    figure = Figure(figsize=(7.5, 0.24 * len(names) + 0.7), layout="constrained")
    axes = figure.subplots()
    colours = ["#3b7be0" if ratio >= 1 else "#d1524f" for ratio in ratios]
    axes.barh(names, ratios, color=colours, height=0.7)
    for bar, (ratio, label) in enumerate(zip(ratios, labels, strict=True)):
        axes.text(max(ratio, 1) + 0.02, bar, label, va="center")
    axes.axvline(1, color="#222222", linewidth=0.8)
    axes.set(xlim=(0, max(ratios) + 0.6), ylim=(len(names) - 0.4, -0.6))
    axes.set_xlabel("the fastest peer's time over tracekiln's: above 1, tracekiln is faster")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
