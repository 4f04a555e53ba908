"""The manual's pages can be reached, and their links lead somewhere."""

import re

import pytest

from tests.support.graphs import CHECKOUT

README = CHECKOUT / "README.md"
PAGES = sorted((CHECKOUT / "docs").glob("*.md"))
OTHERS = [
    CHECKOUT / name for name in ("CHANGELOG.md", "CONTRIBUTING.md", "examples/README.md", "tests/README.md")
]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def local_links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [README, *OTHERS, *PAGES], ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_lead_to_files_and_headings_that_exist(page):
    for path, anchor in local_links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {CHECKOUT / path for path, _ in local_links(README)} == set()


@pytest.mark.parametrize("kind", ["node", "edge", "table", "view"])
def test_the_consumer_subscribes_to_every_data_topic_and_no_other(kind):
    (pattern,) = re.findall(r'subscribe\(\[r"(.*)"\]\)', (CHECKOUT / "docs/consuming.md").read_text())
    topics = [f"crm.{kind}.Person", "crm.transaction", "crm.checkpoint", f"crm2.{kind}.Person"]
    assert [topic for topic in topics if re.match(pattern, topic)] == topics[:1]
