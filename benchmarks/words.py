"""How long `search` takes to find a receipt among very many, as a whole command, and how often it is first.

The rows are the public receipts' true lines, with other digits in each. The peer is a script that parses
every row and looks for the query as it is, and so knows no accents, word ends or misread letters.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import DATA, print_table

PEER = """
import json, sys
path, query = sys.argv[1], sys.argv[2].lower()
if path.endswith(".parquet"):
    import pyarrow.parquet as pq
    rows = pq.read_table(path, columns=["id", "text"]).to_pylist()
else:
    rows = map(json.loads, open(path))
print([row["id"] for row in rows if query in row["text"].lower()][:10])
"""


def invoice_number(row: int) -> str:
    return f"CS{row * 7919 % 10**8:08}"


def write_results(folder: Path, count: int) -> list[Path]:
    """As `ocr` writes them, with a box for each line."""
    rng, lines = random.Random(0), (DATA / "receipts" / "truth.jsonl").read_text().splitlines()
    box = {"x1": 102.5, "y1": 1040.25, "x2": 611.75, "y2": 1072.5, "score": 0.9873}
    kinds = []
    for own in (json.loads(line)["lines"] for line in lines * 30):
        texts = [re.sub(r"\d", lambda _: rng.choice("0123456789"), one) for one in own]
        kinds.append([*texts[:5], "INVOICE NO: @@", *texts[5:], "Merci, à bientôt"])
    records = [
        {"id": "##.jpg", "source": "/scans/##.jpg", "width": 932, "height": 1771, "text": "\n".join(own)}
        | {"lines": [{"text": one} | box for one in own], "error": None, "error_kind": None}
        for own in kinds
    ]
    forms = [json.dumps(record, ensure_ascii=False) + "\n" for record in records]
    with open(folder / "texts.jsonl", "w") as file:
        for row in range(count):
            file.write(forms[row % len(forms)].replace("@@", invoice_number(row)).replace("##", str(row)))
    table = pa.Table.from_pylist(records)
    with pq.ParquetWriter(folder / "texts.parquet", table.schema, compression="zstd") as writer:
        for start in range(0, count, len(table)):
            part = table[: count - start]
            for name in ("id", "source", "text"):
                cells = enumerate(part[name].to_pylist(), start)
                filled = [
                    one.replace("@@", invoice_number(row)).replace("##", str(row)) for row, one in cells
                ]
                part = part.set_column(part.schema.get_field_index(name), name, [filled])
            writer.write_table(part)
    return [folder / "texts.parquet", folder / "texts.jsonl"]


def timed(*command: object) -> tuple[float, str]:
    start = time.perf_counter()
    out = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, check=True)
    return time.perf_counter() - start, out.stdout


def misread_words(path: Path) -> None:
    """Searches what `ocr` read on the public receipts for their true words."""
    import vlmbatch
    from vlmbatch.store import open_results

    texts = {row["id"]: (row["text"] or "").lower() for row in open_results(path).rows(["id", "text"])}
    receipts = map(json.loads, (DATA / "receipts" / "truth.jsonl").read_text().splitlines())
    truths = {one["file"]: " ".join(one["lines"]).lower() for one in receipts if one["file"] in texts}
    table = []
    for name, pattern in (
        ("Words of six letters or more", r"\b[a-z]{6,}\b"),
        ("Long numbers", r"\b[a-z]*\d{5,}\b"),
    ):
        true = {(word, id) for id, text in truths.items() for word in re.findall(pattern, text)}
        words = sorted({word for word, _ in true})
        hits = {(hit.query, hit.id) for hit in vlmbatch.Model().search(path, words, top_k=len(texts))}
        hits = {(word, id) for word, id in hits if id in truths}
        plain = sum(word in texts[id] for word, id in true)
        wrong = sum(word not in truths[id] and word not in texts[id] for word, id in hits)
        table.append([name, len(true), len(true & hits), plain, f"{wrong} of {len(hits)}"])
    print_table(["", "On the receipts", "Found", "Found as plain text", "Hits that lack the word"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--read", type=Path, help="a result of ocr for the receipts: count its words instead")
    arguments, table, rng = parser.parse_args(), [], random.Random(1)
    if arguments.read:
        return misread_words(arguments.read)
    with tempfile.TemporaryDirectory() as folder:
        for path in write_results(Path(folder), arguments.rows):
            search, times, firsts = ("-m", "vlmbatch", "search", path, "-q"), [], 0
            for row in rng.sample(range(arguments.rows), arguments.rounds):
                seconds, out = timed(*search, invoice_number(row))
                times.append(seconds)
                firsts += json.loads(out.splitlines()[0])["id"] == f"{row}.jpg"
            peer = timed("-c", PEER, path, invoice_number(0))[0]
            others = [timed(*search, query)[0] for query in ("total", "perindustrian johor bientot")]
            middle = statistics.median(times)
            seconds = [f"{one:.2f} s" for one in (times[0], middle, *others)]
            size = f"{path.suffix[1:]}, {path.stat().st_size / 1e6:.0f} MB"
            table.append([size, f"{firsts} of {len(times)}", *seconds, f"{peer / middle:.1f}"])
    header = ["Result", "Found first", "First search", "Median", "A word in most rows", "Three words"]
    print_table([*header, "Times as fast as the script"], table)


if __name__ == "__main__":
    main()
