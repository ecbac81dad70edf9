"""The README and the manual."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/**/*.md"))


@pytest.mark.parametrize(
    "page", [README, *(pytest.param(page, marks=pytest.mark.slow) for page in PAGES)], ids=lambda page: page.name
)
def test_the_examples_run(page):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), {})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_resolves_and_every_page_is_listed():
    for page in (README, ROOT / "CHANGELOG.md", *PAGES):
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)
    assert not [page.name for page in PAGES if page.relative_to(ROOT).as_posix() not in README.read_text("utf-8")]
