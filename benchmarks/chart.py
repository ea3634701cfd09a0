"""Draws docs/performance.png from the tables of docs/performance.md. It measures nothing.

python benchmarks/chart.py
"""

import json
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHART = PAGE.with_suffix(".png")
COLOURS = ("#1f6fb2", "#a8a8a8")

type Bars = dict[str, dict[str, str]]  # legend -> row -> the figure as the page writes it


class Panel(NamedTuple):
    table: str  # the table's first heading
    unit: str
    columns: dict[str, str]  # legend -> heading


PANELS = (
    Panel("Paged decode, batch × context", "TB/s", {"jaxllm": "TB/s", "FlashInfer": "FlashInfer"}),
    Panel(
        "Paged prefill, batch × length",
        "TFLOP/s",
        {"jaxllm": "TFLOP/s", "FlashInfer's FA3": "FlashInfer's FA3"},
    ),
    Panel("Decode, batch × context", "TB/s", {"jaxllm": "TB/s", "cuDNN, paged": "cuDNN paged"}),
    Panel(
        "Causal prefill, batch × length",
        "TFLOP/s",
        {"jaxllm": "TFLOP/s", "cuDNN, unpaged": "cuDNN, unpaged"},
    ),
)


def read(page: str, panel: Panel) -> Bars:
    found = [block for block in page.split("\n\n") if block.startswith(f"| {panel.table} |")]
    if len(found) != 1:
        raise ValueError(f"the page has {len(found)} tables headed {panel.table!r}, not one")
    header, _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")] for line in found[0].splitlines()
    )
    if missing := set(panel.columns.values()) - set(header):
        raise ValueError(f"the table {panel.table!r} lacks the columns {sorted(missing)}")
    return {
        legend: {row[0]: row[header.index(heading)] for row in rows}
        for legend, heading in panel.columns.items()
    }


def figures(page: str) -> dict[str, Bars]:
    return {panel.table: read(page, panel) for panel in PANELS}


def draw(axes: Axes, panel: Panel, bars: Bars) -> None:
    width = 0.8 / len(bars)
    for at, (legend, rows) in enumerate(bars.items()):
        places = [row - 0.4 + (at + 0.5) * width for row in range(len(rows))]
        heights = [float(figure.replace(",", "")) for figure in rows.values()]
        drawn = axes.bar(places, heights, width, label=legend, color=COLOURS[at])
        axes.bar_label(drawn, list(rows.values()), padding=2, size=9)
        axes.set_xticks(range(len(rows)), list(rows))
    axes.set(xlabel=panel.table, ylabel=panel.unit)
    axes.margins(y=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(ncols=len(bars), frameon=False, loc="upper center")


def main() -> None:
    shown = figures(PAGE.read_text(encoding="utf-8"))
    chart = Figure((11, 3.2 * len(PANELS) / 2), layout="constrained")
    chart.suptitle("Paged attention on an H100, Llama-3.1-8B's heads, bfloat16")
    for axes, panel in zip(chart.subplots(len(PANELS) // 2, 2).flat, PANELS, strict=True):
        draw(axes, panel, shown[panel.table])
    # A test compares this description with the page, so that the chart cannot go stale.
    chart.savefig(CHART, dpi=110, metadata={"Description": json.dumps(shown)})


if __name__ == "__main__":
    main()
