"""The pages' Python blocks run, in order, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FITTING_PAGES = [
    "README.md",
    "docs/fitting.md",
    "docs/models.md",
    "docs/bayes.md",
    "docs/diagnostics.md",
    "docs/side.md",
    "docs/updating.md",
    "docs/ranking.md",
    "docs/sklearn.md",
]


@pytest.mark.parametrize(
    "page",
    ["docs/core.md", "docs/data.md", *(pytest.param(page, marks=pytest.mark.slow) for page in FITTING_PAGES)],
)
@pytest.mark.filterwarnings("default::FutureWarning", "default::DeprecationWarning")
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_links_lead_to_files():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    ]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
