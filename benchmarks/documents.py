"""Drawn invoices, letters, screenshots, forms and product labels, with the values that stand in them.

A seed varies the names, the wording of the labels, and how dates and amounts are written.
"""

import datetime
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

TEXT, NUMBER, DATE = {"type": "string"}, {"type": "number"}, {"type": "string", "format": "date"}
FIRMS = ["Alder Freight Ltd", "Kestrel Print GmbH", "Northgate Dental", "Osprey Tools Inc", "Tamarind Foods"]
FIRST, LAST = (
    ["Ines", "Tomasz", "Priya", "Walter", "Mei"],
    ["Okafor", "Lindqvist", "Moreau", "Tanaka", "Reyes"],
)
GOODS = ["Paper A4", "Toner black", "Delivery", "Repair work", "Cable 5 m", "Storage box"]
DATE_FORMS = ["%d %B %Y", "%B %d, %Y", "%d.%m.%Y", "%Y-%m-%d", "%d %b %Y"]


class Fact(NamedTuple):
    schema: dict[str, Any]
    question: str
    value: Any  # None where the document lacks it
    printed: str = ""  # where that is not the value itself


class Document(NamedTuple):
    image: Image.Image
    lines: list[str]
    facts: dict[str, Fact]


class Dice(random.Random):
    def __init__(self, seed: str) -> None:
        super().__init__(seed)
        self._dates, self._is_german = self.choice(DATE_FORMS), self.random() < 0.25

    def person(self) -> str:
        return f"{self.choice(FIRST)} {self.choice(LAST)}"

    def code(self, prefix: str) -> str:
        return f"{prefix}{self.randrange(10_000, 999_999)}"

    def date(self, question: str, after: Fact | None = None) -> Fact:
        start = datetime.date.fromisoformat(after.value if after else "2023-01-01")
        day = start + datetime.timedelta(self.randrange(10, 40 if after else 700))
        return Fact(DATE, question, day.isoformat(), day.strftime(self._dates))

    def money(self, cents: int) -> str:
        text = f"{cents / 100:,.2f}"
        return f"{text.translate(str.maketrans(',.', '.,'))} EUR" if self._is_german else f"${text}"

    def amount(self, question: str, cents: int) -> Fact:
        return Fact(NUMBER, question, cents / 100, self.money(cents))


def lacking(kind: str, question: str) -> Fact:
    return Fact({"type": [kind, "null"]}, question, None)


def drawn(lines: list[str], size: tuple[int, int], font_size: int, dark: bool = False) -> Image.Image:
    """A tab starts a line's next column."""
    image = Image.new("RGB", size, "#202428" if dark else "white")
    draw, font, margin = ImageDraw.Draw(image), ImageFont.load_default(font_size), size[0] // 12
    for number, line in enumerate(lines):
        for column, cell in enumerate(cells := line.split("\t")):
            left = margin + column * (size[0] - 2 * margin) * 0.75 / max(len(cells) - 1, 1.5)
            draw.text((left, margin + 1.7 * font_size * number), cell, "white" if dark else "black", font)
    return image


def invoice(dice: Dice) -> Document:
    firm, customer, number = dice.choice(FIRMS), dice.person(), dice.code(dice.choice(["INV-", "2024/", "R"]))
    issued = dice.date("What is the invoice date?")
    due = dice.date("When is the payment due?", issued)
    items = [(name, dice.randrange(1, 6), dice.randrange(500, 60_000)) for name in dice.sample(GOODS, 4)]
    net = sum(count * price for _, count, price in items)
    tax, total = (
        dice.amount("How much is the tax?", net // 5),
        dice.amount("What is the total?", net + net // 5),
    )
    lines = [
        *(firm, "14 Harbour Road, Leeds", "", "INVOICE", f"Bill to:\t{customer}"),
        f"{dice.choice(['Invoice no.', 'Invoice #', 'Number'])}\t{number}",
        f"Customer ID\t{dice.code('C')}",
        f"{dice.choice(['Date', 'Invoice date', 'Issued'])}\t{issued.printed}",
        f"{dice.choice(['Due date', 'Pay by', 'Due'])}\t{due.printed}",
        *("", "Item\tQty\tPrice\tAmount"),
        *(
            f"{name}\t{count}\t{dice.money(price)}\t{dice.money(count * price)}"
            for name, count, price in items
        ),
        *("", f"Subtotal\t{dice.money(net)}", f"{dice.choice(['Tax 20%', 'VAT (20%)'])}\t{tax.printed}"),
        f"{dice.choice(['Total', 'Amount due', 'Grand total'])}\t{total.printed}",
        *("", "Thank you for your business."),
    ]
    facts = {
        "company": Fact(TEXT, "Which company sent this invoice?", firm),
        "customer_name": Fact(TEXT, "What is the name of the customer?", customer),
        "invoice_number": Fact(TEXT, "What is the invoice number?", number),
        "invoice_date": issued,
        "due_date": due,
        "tax": tax,
        "total": total,
        "phone_number": lacking("string", "What is the phone number?"),
    }
    return Document(drawn(lines, (1240, 1754), 22), lines, facts)


def letter(dice: Dice) -> Document:
    firm, reader, writer, reference = dice.choice(FIRMS), dice.person(), dice.person(), dice.code("KT-")
    written, cents = dice.date("What is the date of the letter?"), dice.randrange(4_000, 300_000)
    deadline, owed = dice.date("What is the deadline?", written), dice.amount("How much is owed?", cents)
    lines = [
        *(firm, "8 Mill Lane, Bristol", "", reader, "27 Orchard Street", "", written.printed),
        *(f"Our reference: {reference}", "", f"Dear {reader},", ""),
        "We wrote to you some weeks ago about your account, and have had no reply. Our records",
        f"show that you still owe {owed.printed}. Please pay this by {deadline.printed}. After that day we",
        f"will have to add a fee of {dice.money(1500)}. If you have paid already, please ignore this letter.",
        *("", "Yours sincerely,", writer, "Accounts department"),
    ]
    facts = {
        "recipient": Fact(TEXT, "Who is the letter addressed to?", reader),
        "signed_by": Fact(TEXT, "Who signed the letter?", writer),
        "reference": Fact(TEXT, "What is the reference?", reference),
        "date": written,
        "deadline": deadline,
        "amount_owed": owed,
        "email": lacking("string", "What is the email address?"),
    }
    return Document(drawn(lines, (1240, 1754), 22), lines, facts)


def screenshot(dice: Dice) -> Document:
    name, booking, seat = dice.person(), dice.code("QX"), f"{dice.randrange(2, 40)}{dice.choice('ACDF')}"
    day, price = (
        dice.date("When is the departure?"),
        dice.amount("What is the price?", dice.randrange(9000, 60000)),
    )
    lines = [
        *("9:41\t87%", "", "Your trip is confirmed", "", "Booking code", booking, "", "Passenger", name, ""),
        *("Departure", f"{day.printed}, 07:35", "", "Seat", seat, "", "Extra bag", dice.money(3500), ""),
        *("Price", price.printed, "", "Home\tTrips\tAccount"),
    ]
    facts = {
        "passenger": Fact(TEXT, "Who is the passenger?", name),
        "booking_code": Fact(TEXT, "What is the booking code?", booking),
        "seat": Fact(TEXT, "What is the seat?", seat),
        "departure_date": day,
        "price": price,
        "discount": lacking("number", "What is the discount?"),
    }
    return Document(drawn(lines, (1080, 2340), 40, dark=True), lines, facts)


def form(dice: Dice) -> Document:
    first, last = dice.person().split()
    phone, children = f"0113 496 0{dice.randrange(100, 999)}", dice.randrange(1, 5)
    born = dice.date("What is the date of birth?")
    lines = [
        *("Library membership form", "", f"Surname:\t{last}", f"First name:\t{first}"),
        *(f"Date of birth:\t{born.printed}", f"Telephone:\t{phone}", "Email:", f"Siblings:\t{children}"),
        *(f"Card number:\t{dice.code('')}", "", f"Signed on {dice.date('', born).printed}"),
    ]
    facts = {
        "last_name": Fact(TEXT, "What is the last name?", last),
        "phone": Fact({"type": ["string", "null"]}, "What is the phone number?", phone),
        "siblings": Fact({"type": "integer"}, "How many siblings are there?", children),
        "birth_date": born,
        "email": lacking("string", "What is the email address?"),
    }
    return Document(drawn(lines, (1240, 1754), 24), lines, facts)


def label(dice: Dice) -> Document:
    grams, lot, packed = dice.randrange(12, 90) * 10, dice.code("L"), dice.date("")
    best, product = (
        dice.date("What is the expiry date?", packed),
        dice.choice(["Oat Biscuits", "Red Lentils"]),
    )
    lines = [
        *(product, "Store in a cool, dry place.", f"Energy per 100 g\t{dice.randrange(300, 480)} kcal"),
        *(
            f"Net weight\t{grams} g",
            f"Packed\t{packed.printed}",
            f"Best before\t{best.printed}",
            f"Lot {lot}",
        ),
    ]
    photo = Image.effect_noise((100, 75), 40).resize((2000, 1500), Image.Resampling.BICUBIC).convert("RGB")
    sticker = drawn(lines, (760, 440), 26).convert("RGBA")
    sticker = sticker.rotate(dice.uniform(-4, 4), Image.Resampling.BICUBIC, expand=True)
    photo.paste(sticker, (dice.randrange(200, 900), dice.randrange(200, 800)), sticker)
    facts = {
        "product_name": Fact(TEXT, "What is the name of the product?", product),
        "weight_grams": Fact(NUMBER, "What is the net weight?", grams, str(grams)),
        "lot_number": Fact(TEXT, "What is the lot number?", lot),
        "expiry_date": best,
        "price": lacking("number", "What is the price?"),
    }
    return Document(photo, lines, facts)


KINDS: dict[str, Callable[[Dice], Document]] = {
    one.__name__: one for one in (invoice, letter, screenshot, form, label)
}


def document(kind: str, seed: int) -> Document:
    return KINDS[kind](Dice(f"{kind} {seed}"))
