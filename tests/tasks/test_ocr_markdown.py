import pytest

from vlmbatch.models.documents import DOCTAGS, style_of
from vlmbatch.ocr import Reading
from vlmbatch.tasks.ocr.fidelity import faithful
from vlmbatch.tasks.ocr.markdown import from_doctags, from_markdown

AT = "<loc_1><loc_2><loc_30><loc_40>"
TABLE = "|  | Year | Year |\n| --- | --- | --- |\n| Cost | a\\|b | $5 |\n| Cost | 6 |  |"


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        (f"<page_footer>{AT}7</page_footer><title>{AT}A  report</title>", "# A report\n\n7"),
        ("<section_header_level_1>One</section_header_level_1><text># 2 *</text>", "## One\n\n\\# 2 \\*"),
        ("<text><script>[a](b) $x*y$ $5 * $6</text>", "\\<script>[a]\\(b) $x*y$ $5 \\* $6"),
        (
            f"<formula>{AT}a < b</formula><picture>{AT}<logo><caption>Us</caption></picture>",
            "$$a < b$$\n\nUs",
        ),
        ("<code><_Python_>if a:\n    b</code>", "```python\nif a:\n    b\n```"),
        ("<form><checkbox_selected>Paid</checkbox_selected></form>", "- [x] Paid"),
        (
            "<text>To do</text><ordered_list><list_item>4. Wash</list_item><unordered_list>"
            "<list_item>• Cups</list_item></unordered_list><list_item>5) Dry</list_item></ordered_list>"
            "<unordered_list><list_item>-3 degrees</list_item></unordered_list>",
            "To do\n\n4. Wash\n    - Cups\n5. Dry\n\n- -3 degrees",
        ),
        (
            f"<otsl>{AT}<ecel><ched>Year<lcel><nl><rhed>Cost<fcel>a|b<fcel>$5<nl><ucel><fcel>6<nl>"
            f"<caption>{AT}Costs</caption></otsl>",
            f"Costs\n\n{TABLE}",
        ),
    ],
)
def test_doctags(tags, expected):
    assert from_doctags(f"<doctag>{tags}</doctag>") == expected


def test_a_table_in_html_gets_bars_and_pictures_go():
    rows = "<tr><td></td><th colspan='2'>Year</th></tr><tr><td rowspan=2>Cost<td>a|b<td>$5<tr><td>6</tr>"
    answer = f'```markdown\n# Costs\n<img src="images/bbox_1_2_3_4.jpg" />\n<table>{rows}</table>\n```'
    assert from_markdown(answer) == f"# Costs\n\n{TABLE}"


def test_a_model_is_known_by_its_name():
    assert style_of("granite-docling-258M-mlx idefics3") == DOCTAGS
    assert "bbox_" in style_of("OvisOCR2 qwen3_5").prompt and "Markdown" in style_of("llava").prompt


def test_a_line_that_the_model_dropped_is_put_back_before_what_follows_it():
    first, second = "The first paragraph tells of cabbages", "Another one is about kings and sealing wax"
    lines = [{"text": text, "score": 0.99} for text in (first, "2. Walrus", second, "x = 12345678")]
    markdown = f"```\n{first}\n\n```\n\n{second}\n\n$$x = 12345678$$"
    assert faithful(markdown, Reading(lines, 9, 9, "ocr")) == markdown.replace(
        second, f"2. Walrus\n\n{second}"
    )


def test_a_pdfs_own_text_mends_what_the_model_misread():
    page = ["The height of the rocket after some seconds is", "given by s(t) = 16t + 560t.", "Find the speed"]
    page += ["of the well-", "known rocket, and do not round it.", "Fuel 1,892 Oxygen 680"]
    right = (
        "The height of the rocket after some seconds is given by s(t) = 16t + 560t.\n\n"
        "- Find the speed of the **well-known** rocket, and do not round it.\n\n"
        "| Fuel | 1,892 | Oxygen | 680 |"
    )
    wrong = (
        right.replace("s(t) = 16t + 560t.", "t s ( ) = 16 560 .")
        .replace("1,892", "1,392")
        .replace(" not", "")
    )
    assert faithful(wrong, Reading([{"text": text, "score": 1} for text in page], 9, 9, "pdf")) == right


def test_blocks_in_another_order_are_left_as_they_are():
    first, second = (
        "Our shop opens early\nand sells fresh bread.",
        "Visitors may park their cars behind the church.",
    )
    lines = [{"text": text, "score": 1} for text in (*first.split("\n"), second, "Welcome to all")]
    markdown = f"{second}\n\n{first}\n\nWelcome to all"
    assert faithful(markdown, Reading(lines, 9, 9, "pdf")) == markdown
