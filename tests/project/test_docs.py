"""The manual's examples run, and its links lead somewhere."""

import doctest
import re
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])
OPTIONAL = {"cupy", "dask", "distributed", "jax", "matplotlib", "torch", "torchao", "transformers", "triton"}


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def examples(page):
    found = []
    for block in tokens(page):
        if block.type == "fence" and block.info.strip() == "pycon":
            for example in doctest.DocTestParser().get_examples(block.content):
                example.lineno += block.map[0] + 1
                found.append(example)
    return found


def run_examples(page):
    """A page is one namespace. It runs up to the first example that needs an absent optional package."""
    test = doctest.DocTest(examples(page), {"__name__": "__main__"}, page.name, str(page), 0, None)
    try:
        doctest.DebugRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(test)
    except doctest.DocTestFailure as failure:
        example = failure.example
        message = f"{page}:{example.lineno + 1}\n{example.source}expected:\n{example.want}got:\n{failure.got}"
        raise AssertionError(message) from None
    except doctest.UnexpectedException as failure:
        error, line = failure.exc_info[1], failure.example.lineno + 1
        missing = getattr(error, "name", None) or getattr(error.__cause__, "name", None)
        if isinstance(error, ImportError) and missing in OPTIONAL:
            pytest.skip(f"{page.name} needs {missing} from line {line}")
        raise AssertionError(f"{page}:{line}\n{failure.example.source}raised {error!r}") from error


def anchors(page):
    parsed = tokens(page)
    titles = [parsed[at + 1].content for at, token in enumerate(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page, root):
    inline = [child for token in tokens(page) for child in token.children or ()]
    links = [link for child in inline if (link := child.attrGet("href") or child.attrGet("src"))]
    broken = []
    for link in links:
        if re.match(r"[a-z]+:", link):
            continue
        name, _, anchor = unquote(link).partition("#")
        target = (page.parent / name).resolve() if name else page
        exists = target.exists() and target.is_relative_to(root)
        if not exists or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    return broken


def page_name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=page_name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links(page):
    assert broken_links(page, ROOT) == []


def test_a_wrong_example_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```pycon\n>>> x = 1\n```\n\n```pycon\n>>> x + 1\n3\n```\n")
    with pytest.raises(AssertionError, match=r"page\.md:6\nx \+ 1\nexpected:\n3\ngot:\n2"):
        run_examples(page)


def test_only_optional_packages_excuse_an_example(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```pycon\n>>> import no_such_package\n```\n")
    with pytest.raises(AssertionError, match="ModuleNotFoundError"):
        run_examples(page)


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `title`\n[a](page.md#a-title) [b](#other) ![c](gone.svg) [d](..) `[e](code)`\n")
    assert broken_links(page, tmp_path) == ["#other", "gone.svg", ".."]
