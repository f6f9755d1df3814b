"""Opens pages in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from ranktrace.format.events import PassBegan
from ranktrace_analyzer import Trace
from ranktrace_analyzer.rendering.html import render_html
from ranktrace_analyzer.rendering.markdown import render_markdown
from ranktrace_analyzer.showing.pictures import overview
from tests.analyzer.rendering.hostile import MARKUP, huge_timeline, report_of, timeline_of
from tests.analyzer.rendering.spiky_job import FILE, ODD_REPLY, ODD_ROW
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


def page_for(example, folder, *options):
    assert ranktrace("report", example, "-o", folder / "page.html", *options).status == 0
    return folder / "page.html"


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_example_opens_quietly_and_fits_a_phone(example, visit, tmp_path):
    page, report = visit(page_for(example, tmp_path, "--losses")), Trace(example).check()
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
    (path := tmp_path / "page.html").write_bytes(render_html(report, shown, timeline_of(MARKUP), True).encode())
    page = visit(path)
    assert page.title().startswith("ranktrace") and "1337" not in page.content()
    assert [page.locator(name).count() for name in ("#planted", "img", "script:not([type])", "article figure")] == [
        0,
        0,
        1,
        5,
    ]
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
        ".marks",
        ".epochs",
        "summary",
        ".origin",
        "#samples .turns",
    ):
        assert "<script>" in page.locator(place).first.text_content(), place
    assert page.input_value("#markdown") == render_markdown(report)


def test_a_spike_opens_at_its_sample_whose_text_stays_text(visit, spiky, tmp_path):
    page = visit(page_for(spiky, tmp_path, "--text", "--losses"))
    sample = page.locator("#samples details[open]")
    assert sample.locator("summary > b").inner_text() == f"sample {ODD_ROW} loss-spike"
    assert sample.locator(".origin").inner_text() == f"line {ODD_ROW + 1} of {FILE}"
    assert sample.locator(".turns b").all_inner_texts()[-2:] == ["user", "assistant"]
    assert sample.locator(".trained").inner_text().startswith(ODD_REPLY)
    assert not page.locator("#planted, img").count()
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def chosen_step(page):
    return int(page.inner_text("#chosen-step").split()[1])


def tab_to(page, selector):
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    raise AssertionError(f"the keyboard does not reach {selector}")


def test_the_timeline_by_keyboard_alone(visit, tmp_path):
    page = visit(page_for(FOLDER / "loss-spike/broken.zip", tmp_path, "--losses"))
    kept = sorted(page.eval_on_selector_all("template", "all => all.map(each => +each.dataset.step)"))
    spike = chosen_step(page)
    tab_to(page, "#rank")
    page.keyboard.press("ArrowDown")
    assert page.locator(".lane .picked").count() == 4 and "rank 0: " in page.inner_text(".readout")

    tab_to(page, "#chart")
    absent = next(step for step in range(1, 120) if step not in kept)
    moves = [("End", 120), ("ArrowRight", 120), ("PageUp", kept[-2]), ("Home", 1), ("ArrowLeft", 1)]
    for key, step in [*moves, *(("ArrowRight", step) for step in range(2, absent + 1))]:
        page.keyboard.press(key)
        assert chosen_step(page) == step, key
    assert f"show TRACE --step {absent}" in page.inner_text("#not-kept") and not page.locator("details").count()
    assert page.get_attribute("#chart", "aria-valuetext") == f"Step {absent} · epoch 1"

    tab_to(page, f".marks [data-step='{spike}']")
    page.keyboard.press("Enter")
    assert chosen_step(page) == spike and page.is_hidden("#not-kept")
    assert page.inner_text("summary > b").startswith("sample 211")
    tab_to(page, "details:not([open]) summary")
    page.keyboard.press("Enter")
    assert page.locator("details[open] .turns").count() == 2


def test_a_click_and_a_findings_link_choose_among_starts(visit, tmp_path):
    page = visit(page_for(FOLDER / "replayed-resume/broken.zip", tmp_path))
    width = page.locator("#chart").bounding_box()["width"]
    page.click("#chart", position={"x": 27.5 / (32 + 26) * width, "y": 80})
    assert page.inner_text("#chosen-step") == "Step 28 · start 1 · epoch 1 · given up at a restart"
    page.get_by_role("link", name="see it in the timeline").first.click()
    page.get_by_text("Step 25 · start 2").wait_for()


def test_a_million_steps_of_1024_ranks_are_drawn_and_one_peak_is_found(visit, tmp_path):
    trace = Trace(FOLDER / "loss-spike/fixed.zip")
    (path := tmp_path / "page.html").write_text(render_html(trace.check(), overview(trace.run), huge_timeline(), False))
    page = visit(path)
    page.press("#chart", "End")
    assert chosen_step(page) == 10**6 and "highest 50 on rank 777 in step 1000000" in page.inner_text(".readout")
    page.set_viewport_size(PHONE)
    page.wait_for_function("() => document.querySelectorAll('.steps-axis span').length < 7")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
