"""The cycle's host time against the size of the pool."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

_COLOURS = ("#b4531a", "#1f5fa8", "#2a8a5b")


def draw(rows: list[dict[str, Any]], hardware: str, path: Path) -> None:
    rows = [row for row in rows if row["operation"] == "cycle" and "microseconds" in row]
    page_sizes, sizes = (sorted({row[key] for row in rows}) for key in ("page_size", "size"))
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, len(page_sizes), sharey=True, squeeze=False)[0]
    for panel, page_size in zip(panels, page_sizes, strict=True):
        times = [row["microseconds"] for row in rows if row["page_size"] == page_size]
        for name, colour in zip(times[0], _COLOURS, strict=False):
            panel.loglog(sizes, [time[name] for time in times], "o-", color=colour, label=name)
        panel.set_xticks(sizes, [f"{n >> 20}M" if n >> 20 else f"{n >> 10}K" for n in sizes])
        panel.xaxis.set_minor_formatter(NullFormatter())
        panel.yaxis.set_major_formatter(ScalarFormatter())
        panel.set(title=f"Page size {page_size}", xlabel="Slots in each pool")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Host time, µs")
    panels[0].legend(frameon=False)
    figure.suptitle(f"Allocate 512 tokens, window-free half, release both halves ({hardware})")
    figure.savefig(path, dpi=110)
