"""Opens pages in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from ranktrace.format.events import PassBegan
from ranktrace_analyzer import Trace
from ranktrace_analyzer.rendering.html import render_html
from ranktrace_analyzer.rendering.markdown import render_markdown
from ranktrace_analyzer.showing.pictures import overview
from tests.analyzer.rendering.hostile import MARKUP, report_of
from tests.support.commands import ranktrace
from traces.cases import FOLDER

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

EXAMPLES = sorted(FOLDER.glob("*/*.zip"))
DESKTOP, PHONE = {"width": 1100, "height": 800}, {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page(offline=True)


@pytest.fixture
def visit(tab):
    """Opens a file, and afterwards asserts that the page logged nothing and asked for nothing else."""
    troubles, opened = [], []
    listeners = {
        "console": lambda message: troubles.append(message.text),
        "pageerror": lambda error: troubles.append(str(error)),
        "request": lambda request: request.url in opened or troubles.append(request.url),
    }

    def open_page(path):
        opened.append(path.as_uri())
        tab.set_viewport_size(DESKTOP)
        tab.goto(path.as_uri())
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not troubles


def page_for(example, folder):
    assert ranktrace("report", example, "-o", folder / "page.html").status == 0
    return folder / "page.html"


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_example_opens_quietly_and_fits_a_phone(example, visit, tmp_path):
    page, report = visit(page_for(example, tmp_path)), Trace(example).check()
    assert page.title().startswith(f"ranktrace: {report.verdict}")
    assert page.locator("article .kind b").all_inner_texts() == [finding.rule for finding in report.findings]
    assert page.locator("article figure").count() == sum(
        len(each.evidence) for each in report.findings if not each.cause
    )
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_it_follows_the_colour_scheme(visit, tmp_path):
    page, brightness = visit(page_for(FOLDER / "padded-gather/broken.zip", tmp_path)), {}
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        brightness[scheme] = page.evaluate(r"+getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]")
    assert brightness["dark"] < 50 and brightness["light"] > 200


def test_the_button_copies_the_markdown_that_check_prints(visit, tmp_path):
    page = visit(page_for(example := FOLDER / "padded-gather/broken.zip", tmp_path))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.click("#copy")
    page.get_by_role("button", name="Copied").wait_for()
    printed = ranktrace("check", example, "--format", "markdown").output
    assert page.evaluate("navigator.clipboard.readText()") == printed.rstrip("\n")


def test_recorded_text_is_shown_and_never_obeyed(visit, tmp_path):
    report, run = report_of(MARKUP), Trace(FOLDER / "masked-packs/broken.zip").run
    run.info.versions = {MARKUP: MARKUP}
    for event in run.all(PassBegan):
        event.site = MARKUP
    (shown := overview(run)).facts["model"] = MARKUP
    (path := tmp_path / "page.html").write_bytes(render_html(report, shown, True).encode())
    page = visit(path)
    assert page.title().startswith("ranktrace") and "1337" not in page.content()
    assert [page.locator(name).count() for name in ("#planted", "img", "script", "article figure")] == [0, 0, 1, 5]
    for place in (
        "h3",
        "td",
        "pre",
        ".turns",
        ".order",
        "figcaption",
        ".facts",
        ".versions",
        ".loader .kind",
        "#doubts",
    ):
        assert "<script>" in page.locator(place).first.text_content(), place
    assert page.input_value("#markdown") == render_markdown(report)
