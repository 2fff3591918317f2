import pytest

from vlmbatch.tasks.sentences import is_whole, settled, tidy, with_full_stop

WITHOUT_FILLER = {
    "The image depicts a cat on a sofa.": "A cat on a sofa.",
    "In this image we can see a cat.": "A cat.",
    "In the given picture, there are two dogs that play.": "Two dogs that play.",
    "In this video, a man opens a door.": "A man opens a door.",
    "These images clearly show that the shelf is empty.": "The shelf is empty.",
    "This is a photo of a red bus.": "A red bus.",
    "The photo is a close-up of a rose.": "A close-up of a rose.",
    "Sure! Here is one sentence of alt text for the image:\n\nAn image of a red bus.": "A red bus.",
    "Alt text: Picture of a kite.": "A kite.",
    "This aerial photo shows a port at dusk.": "An aerial photo of a port at dusk.",
    "This black and white image captures a pier.": "A black and white image of a pier.",
}
KEPT = [
    "The image is blurry and dark.",
    "In the picture frame is a wedding photo.",
    "The video display shows a map.",
    "There is no text on the sign.",
    "It is raining on a busy street.",
    "A black and white photo of a pier.",
    "A cat sits. The image shows it from above.",
    "iPhone on a desk.",
    "一只猫。",
    "The image shows",
    "",
]
CUT_OFF = {
    "A cat sits. It has green eyes and a": "A cat sits.",
    'A sign says "Stop." Behind it': 'A sign says "Stop."',
    "A bus stops. It goes to St. Mary": "A bus stops.",
    "A pear is green. It costs 3.50 at the": "A pear is green.",
    "A room.\n\n### Objects\n1. A bed.\n2. A": "A room.\n\n### Objects\n1. A bed.",
    "A wall. It is red. It is red. It is red. It is": "A wall. It is red.",
    "一只猫。它有绿色的": "一只猫。",
    "The image shows a cat that": "A cat that",
}


@pytest.mark.parametrize(("text", "tidied"), [*WITHOUT_FILLER.items(), *zip(KEPT, KEPT, strict=True)])
def test_filler_is_dropped_and_nothing_else(text, tidied):
    assert tidy(text, is_cut_off=False) == tidied


@pytest.mark.parametrize(("text", "tidied"), CUT_OFF.items())
def test_a_text_that_was_cut_off_ends_on_its_last_whole_sentence(text, tidied):
    assert tidy(text, is_cut_off=True) == tidied
    assert not is_whole(text) and is_whole(tidied) == (tidied != "A cat that")


def test_a_last_sentence_that_the_model_ended_is_kept_and_closed():
    assert with_full_stop(tidy("A cat. It sleeps", is_cut_off=False)) == "A cat. It sleeps."
    assert with_full_stop("A cat?") == "A cat?"


@pytest.mark.parametrize("text", [*WITHOUT_FILLER, *KEPT, *CUT_OFF])
def test_what_is_settled_is_never_taken_back_wherever_the_text_ends(text):
    for end in range(len(text) + 1):
        sent = settled(text[:end].strip())
        for later in (text[:more].strip() for more in range(end, len(text) + 1)):
            assert tidy(later, True).startswith(sent) and tidy(later, False).startswith(sent), (sent, later)


def test_the_first_sentence_is_sent_as_it_grows():
    assert settled("The image shows a cat on a red so") == "A cat on a red so"
    assert settled("Two ca") == "Two ca"
