"""What an output holds, also while a run is writing it."""

from collections import Counter
from pathlib import Path

from vlmbatch.rows import Record
from vlmbatch.store import journal
from vlmbatch.store.journal import is_running
from vlmbatch.store.ledger import read_ledger
from vlmbatch.store.reader import open_results


def read_status(output: Path) -> Record:
    """`state` is running, finished, interrupted or, for a file without its journal, unknown."""
    if output.name.endswith(journal.SUFFIX):
        output = output.with_suffix("")
    path = journal.path_for(output)
    kinds: Counter[str] = Counter()
    if path.exists():
        running = is_running(path)
        with read_ledger(output) as ledger:
            notes = ledger.notes
            for errors, count in ledger.index.errors():
                for kind in errors.split(","):
                    kinds[kind] += count
        state = "running" if running else "finished" if notes.closed and notes.inputs else "interrupted"
        settings = notes.settings and notes.settings.values
    else:
        results = open_results(output)
        state, settings = "unknown", results.settings
        columns = [name for name in results.schema.names if name in ("id", "error_kind")]
        kinds.update(str(row.get("error_kind") or "") for row in results.rows(columns))
    succeeded = kinds.pop("", 0)
    counts = {"rows": succeeded + kinds.total(), "succeeded": succeeded, "failed": kinds.total()}
    return {
        "output": str(output),
        "state": state,
        **counts,
        "errors": dict(kinds.most_common()),
        "settings": settings,
    }
