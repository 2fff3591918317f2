"""What a person does to a sheet or a corrections file."""

import csv
import json
from pathlib import Path

import openpyxl

from vlmbatch.correct.shown import Pictures
from vlmbatch.store import open_results

OUT = "out.jsonl"


def correct(desk, out, *lines, name="fixes.jsonl", flags=()):
    return desk("correct", out, desk.manifest(name, lines), *flags)


def seen(desk, out, *names):
    return [tuple(row.get(name) for name in names or ("caption", "corrected")) for row in desk.rows(out)]


def answers(desk, out, column="answers"):
    return [[one["answer"] for one in row] for row in desk.column(out, column)]


def edit_sheet(name, edits, keep=None):
    """`edits` maps a row's number, from 0, and a header to the new cell. `keep` lists the rows that stay."""
    name = Path(name)
    if name.suffix == ".xlsx":
        sheet = openpyxl.load_workbook(name).active
        for (number, header), cell in edits.items():
            sheet.cell(number + 2, [one.value for one in sheet[1]].index(header) + 1).value = cell
        for number in reversed(range(sheet.max_row - 1)):
            if keep is not None and number not in keep:
                sheet.delete_rows(number + 2)
        return sheet.parent.save(name)
    lines = name.read_text("utf-8-sig").splitlines(keepends=True)
    is_json = name.suffix == ".jsonl"
    rows = list(map(json.loads, lines) if is_json else csv.DictReader(lines))
    for (number, header), cell in edits.items():
        rows[number][header] = cell
    rows = rows if keep is None else [rows[number] for number in keep]
    with name.open("w", newline="") as file:
        if is_json:
            return file.writelines(json.dumps(row) + "\n" for row in rows)
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def page_line(desk, out, number, **values):
    """Gives the line that an older release's report saved for an edit to a plain command's row."""
    row = desk.rows(out)[number]
    picture = Pictures(open_results(out)).of(row, None)
    before = {"picture": picture, "values": {name: [row[name]] for name in values}}
    place = {name: row[name] for name in ("id", "source", "start") if row.get(name) is not None}
    return place | values | {"seen": before}
