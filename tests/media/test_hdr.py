import io

import av
import imagecodecs
import numpy as np
import pillow_heif
import pytest
from PIL import Image, PngImagePlugin

# Signals in BT.2020 for paper white, sRGB's red, an 18% grey card and black, by ITU-R BT.2408.
SIGNALS = {
    16: [(0.58, 0.58, 0.58), (0.5325, 0.327, 0.220), (0.412, 0.412, 0.412), (0, 0, 0)],
    18: [(0.75, 0.75, 0.75), (0.7085, 0.2665, 0.130), (0.436, 0.436, 0.436), (0, 0, 0)],
}


def stripes(signals, white):
    return (np.repeat(signals, 16, axis=0)[None].repeat(64, axis=0) * white).round()


def write(container, transfer, signals):
    file, deep = io.BytesIO(), stripes(signals, 65535).astype("<u2")
    shallow = Image.fromarray(stripes(signals, 255).astype(np.uint8))
    if container == "heic":
        tags = {"color_primaries": 9, "transfer_characteristics": transfer, "matrix_coefficients": 9}
        image = pillow_heif.from_bytes("RGB;16", shallow.size, deep.tobytes())
        image.save(file, quality=90, save_nclx_profile=True, enc_params={"preset": "ultrafast"}, **tags)
    elif container == "avif":
        return imagecodecs.avif_encode(
            deep >> 6, 95, speed=10, bitspersample=10, primaries=9, transfer=transfer
        )
    elif container == "png":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([9, transfer, 0, 1]))
        shallow.save(file, "PNG", pnginfo=chunks)
    elif container == "icc":
        shallow.save(file, "TIFF", icc_profile=bytes(132) + b"cicp\0\0\0\0" + bytes([9, transfer, 0, 1]))
    else:
        with av.open(file, "w", "matroska") as output:
            stream = output.add_stream("ffv1", 25, width=shallow.width, height=64, pix_fmt="yuv420p10le")
            codec = stream.codec_context
            codec.color_primaries, codec.color_trc, codec.colorspace = 9, transfer, 9
            frame = av.VideoFrame.from_ndarray(deep, "rgb48le").reformat(
                format="yuv420p10le", dst_colorspace=9
            )
            output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def colours(load, data):
    image = load(data, "video").frames[0].image
    return np.asarray(image, int)[32, 8::16]


@pytest.mark.parametrize("transfer", SIGNALS)
@pytest.mark.parametrize("container", ["heic", "avif", "png", "icc", "video"])
def test_white_stays_white_and_red_stays_red(load, container, transfer):
    shown = colours(load, write(container, transfer, SIGNALS[transfer]))
    # Stills are decoded to 8 bits, and one step of PQ moves the empty channels of pure red by about 15.
    np.testing.assert_allclose(shown, [(255, 255, 255), (255, 0, 0), (118, 118, 118), (0, 0, 0)], atol=16)


@pytest.mark.parametrize("transfer", SIGNALS)
def test_highlights_keep_their_order_and_do_not_darken_the_rest(load, transfer):
    white, _, grey, _ = SIGNALS[transfer]
    signals = [grey, white, np.add(white, 0.08), np.add(white, 0.17)]
    shown = colours(load, write("png", transfer, signals))[:, 0]
    assert shown[0] == pytest.approx(118, abs=3) and 230 < shown[1] < shown[2] < shown[3] == 255
