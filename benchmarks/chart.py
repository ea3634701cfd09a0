"""Draws the charts of docs/performance.md from its tables. It measures nothing.

python benchmarks/chart.py
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
KERNELS, BESIDE_VLLM = PAGE.with_suffix(".png"), PAGE.with_name("beside-vllm.png")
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


def table(page: str, headings: str) -> list[list[str]]:
    """The header and the rows of the table that begins with these headings."""
    found = [block for block in page.split("\n\n") if block.startswith(f"| {headings} |")]
    if len(found) != 1:
        raise ValueError(f"the page has {len(found)} tables headed {headings!r}, not one")
    header, _, *rows = found[0].splitlines()
    return [
        [cell.strip(" ").replace("`", "") for cell in x[1:-1].split("|")] for x in (header, *rows)
    ]


def read(page: str, panel: Panel) -> Bars:
    header, *rows = table(page, panel.table)
    if missing := set(panel.columns.values()) - set(header):
        raise ValueError(f"the table {panel.table!r} lacks the columns {sorted(missing)}")
    return {
        legend: {row[0]: row[header.index(heading)] for row in rows}
        for legend, heading in panel.columns.items()
    }


def figures(page: str) -> dict[str, Bars]:
    return {panel.table: read(page, panel) for panel in PANELS}


def ratios(page: str) -> Bars:
    """jaxllm's rate over vLLM's, by model and workload. A row without a model has the one above."""
    found: Bars = {}
    for model, workload, *_, ratio in table(page, "Model | Workload | vLLM")[1:]:
        found.setdefault(model or list(found)[-1], {})[workload] = ratio
    return found


def described(page: str) -> dict[Path, Any]:
    """What each chart shows. A test compares that with the page, so that no chart can go stale."""
    return {KERNELS: figures(page), BESIDE_VLLM: ratios(page)}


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


def kernels_chart(shown: dict[str, Bars]) -> Figure:
    chart = Figure((11, 3.2 * len(PANELS) / 2), layout="constrained")
    chart.suptitle("Paged attention on an H100, Llama-3.1-8B's heads, bfloat16")
    for axes, panel in zip(chart.subplots(len(PANELS) // 2, 2).flat, PANELS, strict=True):
        draw(axes, panel, shown[panel.table])
    return chart


def vllm_chart(shown: Bars) -> Figure:
    sizes = [len(own) for own in shown.values()]
    chart = Figure((9, 0.8 + 0.28 * sum(sizes)), layout="constrained")
    chart.suptitle("jaxllm's rate over vLLM's on an H100")
    panels = chart.subplots(len(shown), sharex=True, squeeze=False, height_ratios=sizes)
    for axes, (model, own) in zip(panels.flat, shown.items(), strict=True):
        widths = list(map(float, own.values()))
        drawn = axes.barh(list(own), widths, color=[COLOURS[width < 1] for width in widths])
        axes.bar_label(drawn, list(own.values()), padding=2, size=9)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_ylabel(model, rotation=0, ha="right", va="center", weight="bold")
        axes.set_ylim(len(own) - 0.5, -0.5)
        axes.tick_params(labelsize=9, length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.align_ylabels()
    return chart


def main() -> None:
    page = PAGE.read_text(encoding="utf-8")
    charts = {KERNELS: kernels_chart(figures(page)), BESIDE_VLLM: vllm_chart(ratios(page))}
    for path, shown in described(page).items():
        charts[path].savefig(path, dpi=110, metadata={"Description": json.dumps(shown)})


if __name__ == "__main__":
    main()
