"""Broad phrases, in a space where each word has an axis of its own."""

import numpy as np
import pytest

from vlmbatch.tasks import phrases
from vlmbatch.tasks.phrases import KINDS, Phrases

WORDS = [*KINDS, *(kind for kinds in KINDS.values() for kind in kinds), "Tier", "red", "puppy", "sock"]
MEANINGS = {"Tier": "Tier+animal", "red vehicle": "red+vehicle", "puppy": "puppy+dog+dog+animal"}


def vector(text):
    counts = np.bincount([WORDS.index(word) for word in text.split("+")], minlength=len(WORDS))
    return counts / np.linalg.norm(counts)


@pytest.fixture
def prepared(monkeypatch):
    def prepare(text, handicap=0):
        encoded = []

        def encode(_, texts):
            encoded.extend(texts)
            return np.array([vector(MEANINGS.get(one, one)) for one in texts])
            yield

        monkeypatch.setattr(phrases, "kept_text_vectors", encode)
        found = Phrases(None, handicap, ["{}"])
        list(found.prepare([text], keep=True))
        return lambda image: found.cosines(vector(image)[None]).item(), encoded

    return prepare


@pytest.mark.parametrize("text", ["animal", "an animal", "Tier"])
def test_a_phrase_that_means_a_category_fits_its_kinds(prepared, text):
    cosine, _ = prepared(text)
    assert (cosine("horse"), cosine("car")) == (1, 0)
    assert prepared(text, handicap=0.25)[0]("horse") == 0.75


def test_the_rest_of_a_broad_phrase_still_counts(prepared):
    cosine, _ = prepared("red vehicle")
    assert cosine("red+car") > cosine("sock+car") > cosine("sock+horse") == 0


@pytest.mark.parametrize("text", ["dog", "puppy", "sock"])
def test_a_narrow_phrase_gets_nothing_from_other_kinds(prepared, text):
    assert prepared(text)[0]("horse") == 0


def test_only_the_words_that_are_needed_are_encoded(prepared):
    assert prepared("dog")[1] == ["dog"]
    assert prepared("sock")[1] == ["sock", *KINDS]
