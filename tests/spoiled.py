"""Spoils photos, for the tests of cleaning a dataset."""

from PIL import Image, ImageEnhance, ImageFilter


def spoil(files):
    """Blurs, darkens or shrinks every tenth of 150 files, and returns those."""
    changes = [lambda image, by=by: image.filter(ImageFilter.GaussianBlur(by)) for by in (2, 3, 4, 6, 9)]
    changes += [
        lambda image, by=by: ImageEnhance.Brightness(image).enhance(by) for by in (0.05, 0.1, 0.15, 0.2, 0.25)
    ]
    changes += [lambda image, side=side: image.resize((side, side)) for side in (16, 32, 48, 64, 96)]
    for file, change in zip(chosen := sorted(files, key=lambda file: file.name)[3::10], changes, strict=True):
        change(Image.open(file).convert("RGB")).save(file)
    return chosen
