import cmath
import random
from dataclasses import replace

import pytest

from vlmbatch.ocr.layout import in_reading_order
from vlmbatch.ocr.strips import Strip


def at(column, row, text):
    """Places text on a grid of letters that are 10 pixels wide and 24 high."""
    return Strip(10 * (column + len(text) / 2), 24 * row, 10 * len(text) + 10, 22, 0, text=text)


def prose(column, row, name, count=6):
    return [at(column, row + n, f"{name} has running text {'abcdefghijkl'[n]} here") for n in range(count)]


def texts(strips):
    return [one.text for one in strips]


def lines(strips, ordered=0):
    return [" ".join(texts(line)) for line in in_reading_order(strips, ordered)]


@pytest.mark.parametrize("angle", [0, 0.1, -0.5, 1.57, 3.14])
@pytest.mark.parametrize("count", [2, 3])
def test_columns_come_one_after_the_other_between_the_title_and_the_footer(count, angle):
    page = [at(20, 0, "A title that is set across the gutter")]
    page += [one for n in range(count) for one in prose(30 * n, 2, "ABC"[n])] + [at(2, 11, "7")]
    places = [complex(one.x, one.y) * cmath.rect(1, angle) for one in page]
    turned = [replace(one, x=z.real, y=z.imag, angle=angle) for one, z in zip(page, places, strict=True)]
    random.Random(0).shuffle(turned)
    assert lines(turned) == texts(page)


def test_a_running_header_stays_above_the_columns():
    columns = prose(0, 3, "A") + prose(30, 3, "B")
    assert lines([at(0, 0, "Chapter 3"), at(53, 0, "273"), *columns]) == ["Chapter 3 273", *texts(columns)]


def test_long_items_keep_their_prices_even_below_columns_with_the_same_gutter():
    columns = prose(0, 0, "A") + prose(30, 0, "B")
    items, prices = prose(0, 8, "C", 3), [at(50, 8 + n, f"{n}4.50") for n in range(3)]
    rows = [f"{item.text} {price.text}" for item, price in zip(items, prices, strict=True)]
    assert lines(items + prices) == rows
    assert lines(columns + items + prices) == texts(columns) + rows


def test_a_table_with_two_long_cells_is_read_by_rows():
    cells = [[at(0, n, f"2024-03-0{n}") for n in range(6)], prose(13, 0, "A"), prose(43, 0, "B")]
    cells += [[at(75, n, f"1,20{n}.00") for n in range(6)]]
    rows = [" ".join(texts(row)) for row in zip(*cells, strict=True)]
    assert lines([one for column in cells for one in column]) == rows


def test_a_chat_is_read_from_top_to_bottom():
    chat = [one for n in range(6) for one in prose(30 * (n % 2), 4 * n, "ABCDEF"[n], 3)]
    assert lines(chat) == texts(chat)


def test_a_side_bar_is_not_mixed_into_the_article():
    bar = [at(0, 0.5 + 2 * n, name) for n, name in enumerate(["Inbox", "Drafts", "Sent", "Spam"])]
    assert lines(bar + prose(14, 0, "A", 9)) == texts(bar + prose(14, 0, "A", 9))


def test_a_files_own_order_says_whether_a_grid_goes_across_or_down_but_does_not_mix_columns():
    a, b, c, d = (prose(30 * (n % 2), 6 * (n // 2), "ABCD"[n], 3) for n in range(4))
    assert lines(a + b + c + d, ordered=12) == texts(a + b + c + d)
    assert lines(a + c + b + d, ordered=12) == lines(a + b + c + d) == texts(a + c + b + d)
    assert lines([one for pair in zip(a + c, b + d, strict=True) for one in pair], 12) == texts(a + c + b + d)


def test_a_note_in_the_margin_comes_last():
    note = replace(at(-12, 3, "arXiv 2401.00001 v2"), angle=-1.57)
    assert lines([note, *prose(0, 0, "A")]) == texts([*prose(0, 0, "A"), note])


def test_hebrew_starts_at_the_right():
    assert lines([at(0, 0, "שני"), at(20, 0, "ראשון")]) == ["ראשון שני"]


def test_long_labels_keep_their_long_values():
    rows = [("Customer reference number", "Acme Holdings International"), ("Method of transport", "Courier")]
    rows = [rows[0], ("Terms of payment agreed", "Thirty days from the invoice"), rows[0], rows[1]]
    strips = [at(35 * side, n, row[side]) for n, row in enumerate(rows) for side in (0, 1)]
    assert lines(strips) == [" ".join(row) for row in rows]


def test_numbered_boxes_go_by_their_numbers():
    a, b, c, d = (prose(30 * (n % 2), 6 * (n // 2), f"{n + 1}. Box", 3) for n in range(4))
    assert lines(a + c + b + d) == lines(a + c + b + d, ordered=12) == texts(a + b + c + d)


def test_a_charts_axis_beside_prose_is_no_list_of_prices():
    left = prose(0, 0, "a", 4) + prose(0, 6, "b", 4) + prose(0, 12, "c", 4)
    right = [*prose(30, 0, "d", 4), *(at(30, 6 + n, f"{4 - n}.5") for n in range(4)), *prose(30, 12, "e", 4)]
    assert lines(left + right) == texts(left + right)


def test_columns_whose_margins_lean_as_in_a_photo():
    page = prose(0, 0, "a", 12) + prose(28, 0, "b", 12)
    assert lines([replace(one, x=one.x + (0.1 + one.x / 1e4) * one.y) for one in page]) == texts(page)
