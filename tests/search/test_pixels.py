import io
import itertools
from pathlib import Path

import pytest
from PIL import Image

from vlmbatch.options.search import DuplicatesOptions
from vlmbatch.search.pixels import likeness, thumbnail

LIMIT = DuplicatesOptions().min_score
PHOTOS = [
    Image.open(path).convert("RGB") for path in sorted(Path(__file__).parents[2].glob("sample_data/*.jpg"))
]


def alike(one, other):
    return likeness(thumbnail(one), thumbnail(other)) >= LIMIT


@pytest.mark.parametrize("edges", [(0, 0, 0, 0), (0.04, 0.04, 0.04, 0.04), (0.1, 0, 0, 0.07)])
def test_a_copy_that_is_cropped_resized_and_recompressed_is_alike(edges):
    for photo in PHOTOS:
        left, top, right, bottom = (share * side for share, side in zip(edges, photo.size * 2, strict=True))
        copy = photo.crop((left, top, photo.width - right, photo.height - bottom)).reduce(2)
        copy.save(file := io.BytesIO(), "JPEG", quality=40)
        assert alike(photo, Image.open(file)) and alike(Image.open(file), photo)


def test_other_photos_and_other_colours_are_not_alike():
    assert not any(itertools.starmap(alike, itertools.combinations(PHOTOS, 2)))
    shirts = [Image.new("RGB", (90, 90), "white") for _ in range(2)]
    for shirt, colour in zip(shirts, ("red", "blue"), strict=True):
        shirt.paste(colour, (30, 30, 60, 60))
    assert not alike(*shirts)
    assert not alike(Image.new("RGB", (9, 9), "white"), Image.new("RGB", (9, 9), "grey"))
