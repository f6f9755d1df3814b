import re

from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from ranktrace_analyzer import Trace
from ranktrace_analyzer.rendering.markdown import inline, render_markdown
from tests.analyzer.rendering.hostile import MARKUP, huge_report, report_of
from tests.support.commands import ranktrace
from traces.cases import FOLDER

PIECES = ["`", "``", "```", "@a", "#1", "GH-1", "<b>", "*", "_", "[a](b)", "\\", "&amp;", "~~", "$x$", ":smile:"]
PIECES += ["www.a", "a://b", " ", " ", "\n", "\xa0", "(", ")", ".", ":", "-", "1.", "=", "a", "|", ">", "!"]
OWN_TAGS = re.compile(r"<details( open)?><summary>[\w ]+</summary>\s*|</details>\s*|</?sub>")


def parsed(markdown):
    """Every token that a Markdown parser finds, the inline ones too."""
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    return [*blocks, *(token for block in blocks for token in block.children or ())]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=10).map("".join))
@example(MARKUP)
@settings(max_examples=150, derandomize=True, deadline=None)
def test_recorded_text_becomes_no_markup_link_or_mention(text):
    tokens = parsed(render_markdown(report_of(text)))
    kinds = [token.type for token in tokens]
    assert (kinds.count("fence"), kinds.count("heading_open")) == (1, 1)
    assert not {"link_open", "image", "em_open", "s_open", "blockquote_open", "table_open", "code_block"} & {*kinds}
    assert all(OWN_TAGS.fullmatch(token.content) for token in tokens if token.type.startswith("html"))
    # GitHub makes mentions, references, emoji and formulas of whatever lies outside code.
    prose = [token.content for token in tokens if token.type == "text"]
    assert not [text for text in prose if re.search(r"[@#$`]|GH-\d|www\.\w|://|:\w+:", text)]


def test_plain_words_stay_plain_and_code_stays_code():
    assert inline("rank 0's 1,200 rows (15.2%) lack input_ids; pass `ids=a b`.") == (
        "rank 0's 1,200 rows (15.2%) lack `input_ids`; pass `ids=a b`."
    )


def test_check_prints_the_finding_its_witness_and_what_was_verified():
    result = ranktrace("check", FOLDER / "padded-gather/broken.zip", "--format", "markdown")
    assert result.status == 1 and result.output.startswith("### ranktrace: faults")
    assert "**error** `result-duplicates`: the 20 saved predictions cover only 14 of 20 samples" in result.output
    assert any("0  1  2  3  0  0  4  5" in token.content for token in parsed(result.output) if token.type == "fence")
    assert "<summary>Verified</summary>" in result.output


def test_a_clean_run_opens_what_was_verified():
    assert "<details open><summary>Verified" in render_markdown(Trace(FOLDER / "masked-packs/fixed.zip").check())


def test_any_report_fits_an_issue_and_says_what_it_left_out():
    markdown = render_markdown(huge_report(100))
    assert len(markdown) < 65_536
    assert "findings in brief" in markdown and "doubt 0" in markdown and re.search(r"- and [\d,]+ more", markdown)
