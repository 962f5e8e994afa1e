import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {path.relative_to(ROOT): path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text], ids=str)
def test_the_python_examples_run(page):
    for example in re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL):
        exec(example, {})


def test_links_lead_somewhere():
    links = [(page, link) for page, text in PAGES.items() for link in re.findall(r"\]\(([^)#:]+)[)#]", text)]
    assert links
    assert [(page, link) for page, link in links if not (ROOT / page.parent / link).exists()] == []
