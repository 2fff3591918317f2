import base64

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from vlmbatch.media import limits

# One flat colour each, encoded with cjxl, as imagecodecs writes only sRGB. The values are as sRGB shows them.
COLOUR_SPACES = {
    "PQ": (
        (
            "/woD8ZOQR48AEogCAOgAXeUSAAAVKqOMG7yc6/nyQ4fFtI3rDG21bWFJosg4NkkncEgSayDuhksCBBAg5k1wAvYyZOhEg0oS"
            "AA=="
        ),
        (200, 100, 50),
    ),
    "PQ, lossless, in a container": (
        (
            "AAAADEpYTCANCocKAAAAFGZ0eXBqeGwgAAAAAGp4bCAAAAAJanhsbAoAAAA5anhsY/8KAwX8AOTRIw4HAAAAgAgCAQBwAEsY"
            "ixUAnC/GYH0xLxABQAFaAIDCnY4e4CrEhSE="
        ),
        (200, 100, 50),
    ),
    "P3": (
        (
            "/woDQUImNwIAEogCAOgAXeUSAAAVKqOMG7yc6/nyQ4fFtI3rDG21bWFJosg4NkkncEgSiyDuhksCBCBAzJPAYbCXIUMnGlSS"
            "AA=="
        ),
        (215, 93, 31),
    ),
    "linear": (
        (
            "/woDQULRIgASiAIAAAFd5RIAABUqo4wbvJzr+fJDh8W0jesMbbVtAQAAADyAfyWJIuPYJJ3AIUmswmCXbRtgGABmXgqOwFaG"
            "DJ2hQSUJ"
        ),
        (229, 168, 122),
    ),
    "red and blue primaries swapped": (
        (
            "/woDQUIC6JOElzpJn0S/JxEAcaKREBcCABKIAgDkAF3lEgAAFSqjjBu8nOv58kOHxbSN6wxttW1hSaLIODZJJ3BIEksg7ibh"
            "CBAIEPMi2MZwDDKkS0AlCQ=="
        ),
        (50, 100, 200),
    ),
    "lossless, with an ICC profile that swaps red and blue": (
        (
            "/woDQQhvDQMS5gGQmqICw0vzOjpteo35MOYwaIhtbMSAm8xTj2EnzwcJBhQZwp1t3NrubBJH19aQo6OjS2s4gKyjrTMCfMVz"
            "axaLJ444ATDg/8LSiq9ZHOo6cZXLzkoeCgMUrU1lpaeZ6vLbvL9k/Rg9kMs6vgMcfYXNlU09RaWHDbB2thygqWxpKWsO2bOy"
            "PqOaTmMdKsBT3v79m095qzeB+kH6929fqH//+olgjwsBX2vfQDC4OuxBYEgfOI8A2RqCYhfo1gEulmV/dTZNTUjeCU7N4E5Q"
            "OHJzFFW25cMO0KgrSLmDTE0okwbGaL4ucggCAQBoAEsYixUA1BljjBlj5gUiACgkLAAoIIA8omsW"
        ),
        (50, 100, 200),
    ),
    "lossless, with an ICC profile of linear grey": (
        (
            "/woDQRiNHJAwDyCKW8oHq7YSFAVmdt2inNRxg9FdGcCyO267swWA1mf9PxnOXYs4GZnABv5K7bWKV6dPQ74RCAIBADQASxiL"
            "FYAd6n8MCOSaAA=="
        ),
        (137, 137, 137),
    ),
}


@pytest.mark.parametrize("name", COLOUR_SPACES)
def test_colour_spaces(load, name):
    data, colour = COLOUR_SPACES[name]
    picture = load(base64.b64decode(data))
    assert picture.image.size == (24, 16)
    assert picture.image.getpixel((8, 8)) == pytest.approx(colour, abs=5)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize(("dtype", "white", "bits"), [("u1", 255, 8), ("u2", 1023, 10), ("u2", 65535, 16)])
def test_depths_and_transparency(load, channels, dtype, white, bits):
    values = np.random.default_rng(0).integers(0, 256, (11, 13, channels))
    if channels % 2 == 0:
        values[..., -1] = 255 * (values[..., -1] > 127)
    data = imagecodecs.jpegxl_encode(
        (values * white / 255).round().astype(dtype).squeeze(), lossless=True, bitspersample=bits, effort=1
    )
    if bits > 8:  # imagecodecs marks these as linear light
        values = np.where(values > 0, 255 * (1.055 * (values / 255) ** (1 / 2.4) - 0.055), 0).round()
    expected = load(Image.fromarray(values.astype(np.uint8).squeeze())).image
    assert np.abs(np.asarray(load(data).image, int) - np.asarray(expected)).max() <= 2


def test_a_recompressed_jpeg_is_that_jpeg(load, encode):
    tags = Image.Exif()
    tags[0x0112] = 6
    jpeg = encode(Image.radial_gradient("L").resize((40, 24)).convert("RGB"), "JPEG", exif=tags)
    picture = load(imagecodecs.jpegxl_encode_jpeg(jpeg))
    assert (picture.width, picture.height, picture.digest) == (24, 40, load(jpeg).digest)


@pytest.mark.parametrize("size", [(64, 48), (600, 7), (9, 9)])
@pytest.mark.parametrize("boxed", [False, True])
def test_bad_files(failure, monkeypatch, size, boxed):
    data = imagecodecs.jpegxl_encode(np.zeros((*size[::-1], 3), np.uint8), usecontainer=boxed, effort=1)
    assert failure(data[:-4]).kind == "decode"
    monkeypatch.setattr(limits, "PIXELS", 80)
    assert f"{size[0]}x{size[1]} is over the limit" in failure(data).message


def test_a_file_with_black_ink_is_refused(failure):
    # imagecodecs writes no CMYK, so this is its file of four planes, with the type of the last set to black.
    error = failure(base64.b64decode("/wpBQIMOoAMoABQ3AggAARAASABLGIsVgF3A/wAoUosAgHJDQgI="))
    assert error.kind == "unsupported" and "CMYK" in error.message
