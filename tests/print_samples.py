"""Pictures and PDFs with print in them."""

from PIL import Image, ImageDraw, ImageFont

LETTER = ["Invoice 20417", "Please pay within thirty days"]


def printed(lines=LETTER, size=(320, 110), ink="black", ground="white", font_size=20):
    """A line is its text, or its left, its top and its text."""
    image, font = Image.new("RGB", size, ground), ImageFont.load_default(font_size)
    for number, line in enumerate(lines):
        x, y, text = (16, 20 + 1.6 * font_size * number, line) if isinstance(line, str) else line
        ImageDraw.Draw(image).text((x, y), text, ink, font)
    return image


def shown(text, x=20, y=100, font="Plain", size=12, how=""):
    """Gives the operators that show a line on a page. `how` has more of them, such as a colour."""
    return f"q BT /{font} {size} Tf {how} {x} {y} Td ({text}) Tj ET Q\n"


def pdf(*pages, picture=None, entries=""):
    """Makes pages of 240 by 130 points from their operators.

    The font `Shifted` names each letter as the third after it, and `Private` as one that has no meaning.
    `/Scan Do` draws the picture.
    """

    def stream(data, keys=""):
        return f"<< {keys} /Length {len(data)} >>\nstream\n".encode() + data + b"\nendstream"

    def names(first):
        codes = "1 begincodespacerange <00> <FF> endcodespacerange"
        return stream(f"begincmap {codes} 1 beginbfrange <21> <7A> <{first}> endbfrange endcmap".encode())

    grey = (picture or Image.new("L", (1, 1))).convert("L")
    font = "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding {} >>".format
    resources = "<< /Font << /Plain 3 0 R /Shifted 4 0 R /Private 5 0 R >> /XObject << /Scan 8 0 R >> >>"
    shared = f"/MediaBox [0 0 240 130] /Resources {resources}"
    kids = " ".join(f"{9 + 2 * n} 0 R" for n in range(len(pages)))
    scan = f"/Subtype /Image /Width {grey.width} /Height {grey.height} /ColorSpace /DeviceGray"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} {shared} >>",
        *(font(""), font("/ToUnicode 6 0 R"), font("/ToUnicode 7 0 R"), names("0024"), names("E021")),
        stream(grey.tobytes(), f"{scan} /BitsPerComponent 8"),
    ]
    for page in pages:
        objects += [f"<< /Type /Page /Parent 2 0 R /Contents {len(objects) + 2} 0 R {entries} >>"]
        objects += [stream(page.encode("cp1252"))]
    data, table = b"%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(data):010} 00000 n \n"
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body if isinstance(body, bytes) else body.encode())
    end = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(data)}\n%%EOF"
    return data + (table + end).encode()
