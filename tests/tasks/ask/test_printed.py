import datetime
import random

import pytest

from vlmbatch.tasks.ask.printed import dates_in, decimal_mark, numbers_in


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("Total: RM8.20 CHANGE RM .50", [8.2, 0.5]),
        ("$1,299.00 and 1,250 more at 1.250", [1299, 1250, 1.25]),
        ("1.299,00 € und 1.250 zu 0,125", [1299, 1250, 0.125]),
        ("1 234,50 € ; CHF 1'234.50 ; ₹1,23,456.00", [1234.5, 1234.5, 123456]),
        ("Box 1 288.94", [1, 288.94]),
        ("1.234.567", [1234567]),
        ("Refund -12.00, -$3.50, size 10-12", [-12, -3.5, 10, 12]),
        ("19/03/2018 18:24 Total 7", [7]),
        ("No.12 ref 12345678901234567890", [12]),
    ],
)
def test_numbers_are_read_as_their_page_writes_them(text, numbers):
    assert [one.value for one in numbers_in(text, decimal_mark(text))] == numbers


@pytest.mark.parametrize(
    ("text", "dates"),
    [
        ("05 Mar 2018 18:24", ["2018-03-05"]),
        ("on the 3rd of May, 2021 or Sept. 9, 2021", ["2021-05-03", "2021-09-09"]),
        (
            "am 1. März 2024, le 2 août 2024, el 3 de enero de 2024",
            ["2024-03-01", "2024-08-02", "2024-01-03"],
        ),
        ("[Sales]2018-01-05 22:55, 2024年5月6日", ["2018-01-05", "2024-05-06"]),
        ("04.03.24 and 19/03/201818:24", ["2024-03-04", "2018-03-19"]),
        ("03/04/2024 due 03/25/2024", ["2024-03-04", "2024-03-25"]),
        ("03/04/2024 due 25/04/2024", ["2024-04-03", "2024-04-25"]),
        ("Tel 03-5519-0823, 31/02/2020, 18341/103/T01, v1.2.30.4, 2 Mars 12.50", []),
    ],
)
def test_dates_are_found_in_any_form(text, dates):
    assert [(one.value, one.is_ambiguous) for one in dates_in(text)] == [(one, False) for one in dates]


def test_a_date_that_could_be_either_says_so():
    (alone,), (american,) = dates_in("03/04/24"), dates_in("Austin, TX 78701\n03/04/24")
    assert (alone.value, american.value) == ("2024-04-03", "2024-03-04")
    assert alone.is_ambiguous and american.is_ambiguous
    assert dates_in("03/04/24", is_month_first=True)[0][::3] == ("2024-03-04", False)


@pytest.mark.parametrize("form", ["%d %B %Y", "%b %d, %Y", "%d.%m.%Y", "%Y/%m/%d", "%d-%b-%y", "%d/%m/%y"])
def test_every_date_comes_back(form):
    dice = random.Random(form)
    for _ in range(100):
        day = datetime.date(1960, 1, 1) + datetime.timedelta(dice.randrange(30_000))
        (found,) = dates_in(f"No. 7 Date: {day.strftime(form)} 09:15")
        assert (found.value, found.text) == (day.isoformat(), day.strftime(form))
