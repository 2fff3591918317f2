"""Pictures that share a layout and differ in little, and the ways in which people copy a picture."""

import io
import random

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

WORDS = (  # noqa: SIM905
    "amber basket candle desert engine forest garlic harbour island jacket kettle lantern meadow needle "
    "orchard pepper quarry ribbon saddle timber valley walnut and the of to with from near"
).split()


def font(size):
    return ImageFont.load_default(size)


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def scene(seed, size=(480, 360)):
    """Shapes of all sizes under some grain, so that it has detail at every scale, as a photo does."""
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", size, tuple(rng.integers(40, 220, 3)))
    draw = ImageDraw.Draw(image)
    for radius in np.geomspace(min(size) / 3, 2, 300):
        x, y = rng.random(2) * size
        shape = draw.ellipse if rng.random() < 0.5 else draw.rectangle
        shape((x - radius, y - radius * 0.7, x + radius, y + radius * 0.7), tuple(rng.integers(30, 230, 3)))
    return grainy(image.filter(ImageFilter.GaussianBlur(0.6)), seed, 2)


def grainy(image, seed, level):
    noise = np.random.default_rng(seed).standard_normal((image.height, image.width, 1), np.float32) * level
    return Image.fromarray((np.asarray(image) + noise).round().clip(0, 255).astype(np.uint8))


def form(name="Walnut", amount="1380.50", size=(1240, 1754), points=22, ink="black"):
    image = Image.new("RGB", size, "white")
    draw, rng, (width, height) = ImageDraw.Draw(image), random.Random(0), size
    draw.text((width * 0.1, height * 0.05), "Claim for expenses", "black", font(2 * points))
    for line, value in enumerate([words(rng, 2), name, words(rng, 3), "2024-03-18", amount, words(rng, 2)]):
        y = height * (0.15 + 0.06 * line)
        draw.text((width * 0.1, y + 8), words(rng, 1).title(), "black", font(points))
        draw.rectangle((width * 0.35, y, width * 0.9, y + 2 * points), outline="black")
        draw.text((width * 0.37, y + 8), value, ink, font(points))
    for y in range(int(height * 0.55), int(height * 0.9), 2 * points):
        draw.text((width * 0.1, y), words(rng, 9), "black", font(points))
    return image


def page(seed, size=(850, 1100)):
    image = Image.new("RGB", size, "white")
    draw, rng = ImageDraw.Draw(image), random.Random(seed)
    draw.text((90, 70), "Minutes of the meeting", "black", font(30))
    for y in range(150, size[1] - 90, 26):
        draw.text((90, y), words(rng, 16)[:84], "black", font(16))
    return image


def chat(last="see you at 5", clock="9:41", seed=0):
    image = Image.new("RGB", (750, 1334), (24, 26, 32))
    draw, rng = ImageDraw.Draw(image), random.Random(seed)
    draw.text((30, 14), clock, "white", font(24))
    for line, text in enumerate([*(words(rng, rng.randint(2, 5)) for _ in range(9)), last]):
        width, y = draw.textlength(text, font(28)) + 44, 130 + 100 * line
        x, colour = (720 - width, (20, 110, 240)) if line % 2 else (30, (58, 58, 64))
        draw.rounded_rectangle((x, y, x + width, y + 66), 24, colour)
        draw.text((x + 22, y + 16), text, "white", font(28))
    return image


def slide(bullets=3, number=1, seed=0):
    image = Image.new("RGB", (1280, 720), (250, 248, 240))
    draw, rng = ImageDraw.Draw(image), random.Random(seed)
    draw.rectangle((0, 0, 40, 720), (170, 40, 40))
    draw.text((100, 50), words(rng, 3).title(), (170, 40, 40), font(50))
    for line in range(bullets):
        draw.text((120, 190 + 70 * line), words(rng, 5), (40, 40, 40), font(32))
    draw.text((1220, 680), str(number), (120, 120, 120), font(16))
    return image


def stars(seed):
    image, rng = Image.new("RGB", (900, 600), (4, 6, 14)), random.Random(seed)
    for _ in range(80):
        ImageDraw.Draw(image).circle((rng.randrange(900), rng.randrange(600)), rng.choice((1, 2)), "white")
    return image


def sign(text, ground="black", ink="white"):
    image = Image.new("RGB", (960, 540), ground)
    ImageDraw.Draw(image).text((480, 270), text, ink, font(60), anchor="mm")
    return image


def encoded(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def jpeg(image, quality=85, **options):
    return encoded(image, quality=quality, **options)


def png(image):
    return encoded(image, "PNG", compress_level=1)


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def scaled(image, factor, method=Image.Resampling.LANCZOS):
    return image.resize((round(image.width * factor), round(image.height * factor)), method)


def cropped(image, left, top, right, bottom):
    width, height = image.size
    return image.crop((left * width, top * height, (1 - right) * width, (1 - bottom) * height))


def with_orientation(image):
    """Stores it sideways, with the tag that turns it upright."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return jpeg(image.transpose(Image.Transpose.ROTATE_90), exif=exif)


def _any_crop(image, rng):
    return cropped(image, *(rng.choice((0, rng.uniform(0, 0.1))) for _ in range(3)), rng.uniform(0.01, 0.1))


def _any_size(image, rng, least=0.3):
    methods = Image.Resampling.LANCZOS, Image.Resampling.BICUBIC, Image.Resampling.BILINEAR
    return scaled(image, rng.uniform(least, 0.9), rng.choice(methods))


def _any_turn(image, rng):
    return image.transpose(rng.choice(list(Image.Transpose)))


# Each takes a picture and a `random.Random`, and gives a file's bytes.
COPIES = {
    "Half the size": lambda image, rng: jpeg(image.reduce(2)),
    "Any smaller size": lambda image, rng: jpeg(_any_size(image, rng), rng.randint(60, 95)),
    "A thumbnail of 200 pixels": lambda image, rng: jpeg(scaled(image, 200 / max(image.size)), 75),
    "Enlarged": lambda image, rng: jpeg(scaled(image, rng.uniform(1.2, 2), rng.choice((1, 2, 3))), 92),
    "JPEG quality 25": lambda image, rng: jpeg(image, 25),
    "JPEG quality 60 to 100": lambda image, rng: jpeg(image, rng.randint(60, 100)),
    "Saved as PNG": lambda image, rng: png(image),
    "Saved as WebP": lambda image, rng: encoded(image, "WEBP", quality=75, method=0),
    "A tenth off each edge": lambda image, rng: jpeg(cropped(image, 0.1, 0.1, 0.1, 0.1)),
    "Up to a tenth off any edges": lambda image, rng: jpeg(_any_crop(image, rng), rng.randint(60, 95)),
    "Mirrored": lambda image, rng: jpeg(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), 90),
    "Turned": lambda image, rng: jpeg(image.rotate(rng.choice((90, 180, 270)), expand=True), 95),
    "Turned, with an EXIF tag": lambda image, rng: with_orientation(image),
    "Cropped, smaller, turned and at quality 50": lambda image, rng: jpeg(
        _any_turn(_any_size(_any_crop(image, rng), rng, 0.5), rng), 50
    ),
}
