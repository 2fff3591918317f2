"""Write a small camera RAW file, for the tests and the decoding benchmark."""

import io

import numpy as np
import tifffile
from PIL import Image

_XYZ_TO_SRGB = (324, -154, -50, -97, 188, 4, 6, -20, 106)  # in hundredths


def dng(scene, preview=None, orientation=1, crop=None):
    """Return a DNG of a PIL image, with a thumbnail first and, if given, the bytes of a JPEG preview."""
    light = ((np.arange(256) / 255) ** 2.2 * 65535).astype(np.uint16)
    pixels = np.asarray(scene)
    mosaic = light[pixels[..., 1]]
    mosaic[::2, ::2], mosaic[1::2, 1::2] = light[pixels[::2, ::2, 0]], light[pixels[1::2, 1::2, 2]]
    camera = [
        (274, "H", 1, orientation),
        (50706, "B", 4, (1, 4, 0, 0)),
        (50708, "s", 0, "Test camera"),
        (50721, "2i", 9, [part for value in _XYZ_TO_SRGB for part in (value, 100)]),
        (50778, "H", 1, 21),
    ]
    sensor = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2))]
    if crop:
        sensor += [(50719, "I", 2, crop[:2]), (50720, "I", 2, crop[2:])]
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as tiff:
        thumbnail = np.asarray(scene.resize((32, 32 * scene.height // scene.width)))
        tiff.write(thumbnail, subfiletype=1, subifds=2 if preview else 1, extratags=camera, metadata=None)
        tiff.write(mosaic, photometric="cfa", extratags=sensor, metadata=None)
        if preview:
            width, height = Image.open(io.BytesIO(preview)).size
            layout = {
                "shape": (height, width, 3),
                "dtype": "u1",
                "rowsperstrip": height,
                "photometric": "ycbcr",
            }
            tiff.write(iter([preview]), subfiletype=1, compression="jpeg", metadata=None, **layout)
    return file.getvalue()
