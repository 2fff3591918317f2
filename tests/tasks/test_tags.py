import pytest

from vlmbatch.tasks.tags import is_complete, settled, tidy

LISTS = {
    "cat, Red sofa, cat, and a window.": "cat, red sofa, window",
    '1. Cat\n2. "Red sofa"; #window': "cat, red sofa, window",
    "\n**Objects:**\n- A fork\n- **The spoon**\n\nThese are all on a blue table.": "fork, spoon",
    "image, black and white, 4x4, 3.5 mm jack, apple, etc.": "black and white, 4x4, 3.5 mm jack, apple",
    "猫，沙发、窗": "猫, 沙发, 窗",
    ", ".join("bcdefghijklm"): ", ".join("bcdefghijk"),
}


@pytest.mark.parametrize(("text", "tidied"), LISTS.items())
def test_lists_come_out_in_one_shape_and_no_tag_is_taken_back(text, tidied):
    assert tidy(text, is_cut_off=False) == tidied
    assert all(tidied.startswith(settled(text[:end].strip())) for end in range(len(text)))


def test_half_a_tag_is_dropped():
    assert tidy("cat, sofa, win", is_cut_off=True) == settled("cat, sofa, win") == "cat, sofa"


def test_a_list_is_complete_when_it_is_full_or_repeats_itself():
    assert is_complete("bird, sky, sky, sky,") and is_complete(", ".join("bcdefghijk") + ",")
    assert not is_complete("bird, sky, sky, grass,") and not is_complete("bird, sky, sky, sky")
