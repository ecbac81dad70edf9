"""The README and the manual."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_the_examples_in_the_manual_run_and_its_links_resolve(page):
    text = page.read_text("utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert all((page.parent / target).exists() for target in re.findall(r"\]\(([\w./-]+)[#)]", text))
