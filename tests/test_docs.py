import re
from contextlib import nullcontext

import psycopg  # noqa: F401  (Its C extension cannot be loaded while time is frozen.)
import pytest

import throttle
from support import ROOT
from throttle.testing import frozen_time

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_CODE = [page for page in PAGES if "```python\n" in page.read_text("utf-8")]


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8").replace("/var/lib/app", str(tmp_path))
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    namespace = {"__name__": page.stem}
    with nullcontext() if page.name == "testing.md" else frozen_time():
        for block in blocks:
            exec(compile(block, str(page), "exec"), namespace)
    for name, function in namespace.items():
        if name.startswith("test_"):
            with frozen_time() as throttle_time:
                function(throttle_time)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    members = [*vars(throttle.RateLimiter), *vars(throttle.Registry), *vars(throttle.Permit)]
    names = [name for name in [*throttle.__all__, *members] if name[0] != "_"]
    assert [name for name in names if f"`{name}" not in reference] == []
