"""The manual's charts show the figures in the manual's tables."""

import json

import pytest
from PIL import Image

from benchmarks import chart

PANEL = chart.Panel("Work", "tokens/s", {"ours": "Rate", "theirs": "Peer"})
TABLE = "| Work | Rate | Share | Peer |\n|---|---|---|---|\n| a | 1,200 | 9% | 7 |\n"


def test_the_charts_are_current():
    for path, expected in chart.described(chart.PAGE.read_text(encoding="utf-8")).items():
        with Image.open(path) as image:
            assert json.loads(image.info["Description"]) == expected, "run benchmarks/chart.py"


def test_a_row_without_a_model_has_the_one_above():
    page = "| Model | Workload | vLLM | Ratio |\n|---|\n| a | `x` | 1 | 2.0 |\n| | y | 1 | 0.5 |"
    assert chart.ratios(page) == {"a": {"x": "2.0", "y": "0.5"}}


def test_columns_are_found_by_their_headings():
    bars = chart.read(f"Before.\n\n{TABLE}\nAfter.", PANEL)
    assert bars == {"ours": {"a": "1,200"}, "theirs": {"a": "7"}}


@pytest.mark.parametrize(
    ("page", "message"),
    [("", "0 tables"), (f"{TABLE}\n{TABLE}", "2 tables"), (TABLE.replace("Peer", "X"), "Peer")],
    ids=["no table", "two tables", "no column"],
)
def test_a_changed_page_is_refused(page, message):
    with pytest.raises(ValueError, match=message):
        chart.read(page, PANEL)
