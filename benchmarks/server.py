"""How much of a server's capacity a run uses with no flag, and its memory on the way.

python -m benchmarks.server --rows 20000

The server is a stand-in on loopback, with a number of slots and a fixed time for each request. The run is
the command line, on real photos, into a Parquet file.
"""

import argparse
import asyncio
import csv
import json
import re
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import psutil
import pyarrow.parquet as pq

from benchmarks.common import photos, print_table


class StandIn:
    """It parses as little as it can, as it shares the cores with the run."""

    def __init__(self, slots: int, seconds: float) -> None:
        self.slots, self.seconds = asyncio.Semaphore(slots), seconds
        self.arrivals: list[tuple[float, int]] = []  # the time of each row, and the requests then in hand
        self.in_hand, self.last_reply = 0, 0.0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                length = re.search(rb"(?i)content-length: (\d+)", head)
                body = await reader.readexactly(int(length[1])) if length else b""
                row = re.search(rb"Row \d+", body[-500:])
                self.in_hand += 1
                self.arrivals += [(time.monotonic(), self.in_hand)] if row else []
                async with self.slots:
                    await asyncio.sleep(self.seconds)
                self.in_hand, self.last_reply = self.in_hand - 1, time.monotonic()
                choice = {"message": {"content": row[0].decode() if row else "A colour"}}
                reply = json.dumps({"choices": [choice]}).encode()
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(reply), reply))
        writer.close()


async def measure(options: argparse.Namespace, folder: Path) -> None:
    with open(manifest := folder / "rows.csv", "w", newline="") as file:
        files = islice(cycle(photos(options.photos.absolute(), 80)), options.rows)
        csv.writer(file).writerows([("number", "image"), *enumerate(files)])
    stand_in, output = StandIn(options.slots, options.seconds), folder / "out.parquet"
    async with await asyncio.start_server(stand_in.serve, "127.0.0.1", 0, limit=1 << 20) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        flags = [manifest, "--prompt", "Row {number}", "-o", output, "--server", url, "-m", "stand-in"]
        start = time.monotonic()
        run = await asyncio.create_subprocess_exec(sys.executable, "-m", "vlmbatch", "caption", *flags)
        process, memory, seconds = psutil.Process(run.pid), [0] * 4, 0.0
        while run.returncode is None:
            with suppress(psutil.Error):
                quarter = min(3, 4 * len(stand_in.arrivals) // options.rows)
                memory[quarter] = max(memory[quarter], process.memory_info().rss)
                seconds = sum(process.cpu_times()[:2])
            await asyncio.sleep(0.1)
        whole = time.monotonic() - start
    if pq.read_table(output)["caption"].to_pylist() != [f"Row {n}" for n in range(options.rows)]:
        sys.exit("Rows were lost or mixed up.")
    least = options.rows * options.seconds / options.slots
    in_hand = sorted(count for _, count in stand_in.arrivals)
    figures = {
        "Requests for rows": len(in_hand),
        "Of capacity, with start-up and the last write": f"{least / whole:.1%}",
        "From the first row to the last": f"{least / (stand_in.last_reply - stand_in.arrivals[0][0]):.1%}",
        "Requests at once: median, most": f"{in_hand[len(in_hand) // 2]}, {in_hand[-1]}",
        "Processor time for a row": f"{1000 * seconds / options.rows:.1f} ms",
        "Most memory in each quarter": ", ".join(f"{size / 1e6:.0f}" for size in memory) + " MB",
    }
    print_table(["", f"{options.slots} slots of {options.seconds:g} s"], figures.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--photos", type=Path, default=Path("sample_data"), help="a folder of JPEGs")
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--slots", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=0.2, help="that each request takes")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(parser.parse_args(), Path(folder)))


if __name__ == "__main__":
    main()
