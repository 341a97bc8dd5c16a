"""The HTML report, and the plot of one metric."""

import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest

import research
from experiments.cli import main
from pallas_kernels.errors import InputError
from research.results import ResultsFile

ROOT = Path(__file__).parents[3]
HOSTILE = "=1+1</td><script>alert('$a_b_c$')</script><img src=x>"


def row(cache, context, ms, **others):
    about = {"experiment": "decode", "model": "m", "weights_origin": "random", "device": "card", "route": "hopper"}
    sizes = {"lengths": f"1x{context}", "batch": 1, "context": context}
    return about | sizes | {"status": "ok", "cache": cache, "ms_per_step": ms, "spread_ms": 0.5} | others


ROWS = [row("bf16", 8192, 9.0), row("bf16", 1024, 4.0), row("rot4", 8192, 5.0), row("rot4", 1024, 3.0)]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def lines(ax):
    return [container.lines[0].get_xydata().tolist() for container in ax.containers]


def test_a_metric_is_drawn_over_the_swept_number_with_units_and_error_bars():
    figure = research.plot_metric(pd.DataFrame([*ROWS, row("int4", 1024, None, status="oom")]), "ms_per_step")
    [ax] = figure.axes
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("context (tokens)", "Time of a step (ms)")
    assert lines(ax) == [[[1024, 4], [8192, 9]], [[1024, 3], [8192, 5]]]
    assert ax.containers[0].lines[2][0].get_segments()[0].tolist() == [[1024, 3.75], [1024, 4.25]]
    assert [text.get_text() for text in figure.legends[0].texts] == ["bf16", "rot4"]
    assert "random weights" in figure.get_suptitle() and "interquartile" in figure.get_supxlabel()


@pytest.mark.parametrize(("contexts", "marked"), [((100, 900, 8000), True), ((100, 110, 8000), False)])
def test_the_swept_values_are_the_ticks_unless_they_would_overlap(contexts, marked):
    [ax] = research.plot_metric(pd.DataFrame([row("bf16", n, 1.0) for n in contexts]), "ms_per_step").axes
    assert (tuple(ax.get_xticks()) == contexts) == marked


def test_rows_that_differ_only_in_an_override_are_told_apart():
    rows = [row("bf16", 64, ms, overrides=f"prompt='a b=c' max_requests={ms} out={ms}") for ms in (1, 2)]
    [ax] = research.plot_metric(pd.DataFrame(rows), "ms_per_step").axes
    assert (ax.get_xlabel(), lines(ax)) == ("max_requests", [[[1, 1], [2, 2]]])


def test_formats_alone_are_bars_with_their_intervals():
    rows = [row(cache, 64, 1.0, kl=kl, kl_low=kl / 2, kl_high=2 * kl) for cache, kl in (("int8", 1), ("int4", 4))]
    [ax] = research.plot_metric(pd.DataFrame(rows), "kl").axes
    assert [(name.get_text(), bar.get_width()) for name, bar in zip(ax.get_yticklabels(), ax.patches, strict=True)] == [
        ("int8", 1),
        ("int4", 4),
    ]
    assert [bar[:, 0].tolist() for bar in ax.collections[0].get_segments()] == [[0.5, 2], [2, 8]]
    assert [text.get_text() for text in ax.texts] == ["1", "4"]
    with pytest.raises(InputError, match=r"'speed'; choose from .*ms_per_step"):
        research.plot_metric(pd.DataFrame(rows), "speed")


def test_the_page_stands_alone_keeps_text_as_text_and_shows_each_configs_last_run(tmp_path, capsys):
    rows = [each | {"job": f"j{n}", "started": "2", "model": HOSTILE} for n, each in enumerate(ROWS)]
    failed = row("int4", 64, None, status="oom", error=HOSTILE + "!", job="j9")
    ResultsFile(tmp_path / "results.csv").append([rows[0] | {"started": "1", "ms_per_step": 77.0}, *rows, failed])
    assert main(["--report", str(tmp_path)]) == 0
    assert capsys.readouterr().out == f"Wrote {tmp_path / 'report' / 'index.html'}\n"
    page = Page(tmp_path / "report" / "index.html")
    assert {HOSTILE, HOSTILE + "!", "9.00", "1.80x", "1 failed"} <= set(page.texts) and "77.00" not in page.texts
    assert [tag for tag, _ in page.tags if tag in ("script", "img", "link")] == ["img", "script"]
    links = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert all(link.startswith(("#", "data:image/png;base64,")) for link in links)
    assert ("td", {"data-number": "9.0"}) in page.tags
    assert (tmp_path / "report" / "decode-ms_per_step.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "report" / "decode-ms_per_step.pdf").read_bytes().startswith(b"%PDF")


def test_a_folder_without_rows_and_another_page_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*results\.csv"):
        research.write_report(tmp_path)
    (tmp_path / "results.csv").touch()
    with pytest.raises(InputError, match="has no rows"):
        research.write_report(tmp_path)
    ResultsFile(tmp_path / "results.csv").append([row("bf16", 64, None, status="error", error="no")])
    page = research.write_report(tmp_path)
    assert research.write_report(tmp_path) == page
    page.write_text("mine")
    with pytest.raises(InputError, match="not a report"):
        research.write_report(tmp_path)
    assert page.read_text() == "mine"


FILES = [path.name for path in sorted(ROOT.glob("docs/results/*.csv")) if path.read_bytes().startswith(b"schema")]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FILES)
def test_the_published_results_give_a_report(tmp_path, name):
    page = Page(research.write_report(ROOT / "docs" / "results" / name, tmp_path))
    assert sum(tag == "img" for tag, _ in page.tags) == len(list(tmp_path.glob("*.pdf"))) > 0


@pytest.mark.exhaustive
def test_a_jobs_process_imports_neither_tables_nor_plots_nor_hydra():
    source = "import sys, experiments.workers; print(*{'pandas', 'matplotlib', 'hydra'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", source], cwd=ROOT, text=True).strip() == ""
