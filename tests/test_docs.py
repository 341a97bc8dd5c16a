import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_tables_of_results_are_those_of_the_csv_files():
    script = runpy.run_path(str(ROOT / "docs" / "results" / "render.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert sorted(re.findall(r"<!-- table: (\w+) -->\n\|", page)) == sorted(script["TABLES"])
    assert script["rendered"](page) == page


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
