"""Hold a document model's Markdown against the plain reading, as such a model may drop or invent text."""

import difflib
import re
import unicodedata

from vlmbatch.ocr import Reading
from vlmbatch.tasks.ocr.markdown import escaped

_WORD = re.compile(r"[^\W_]+(?:[.,]\d+)*")
_FORMULA = re.compile(r"\$\$.*?\$\$|\\[A-Za-z]+", re.DOTALL)
_LEGIBLE = 0.9  # the score from which a line is evidence
_LEAST_SHARE = 0.8
_RUN = 5


def faithful(markdown: str, reading: Reading) -> str | None:
    """Mends small faults. Gives None if it lacks much of the clear print, or has much that is not there."""
    clear = [line["text"] for line in reading.lines if line["score"] >= _LEGIBLE]
    is_all_clear = sum(map(len, clear)) >= 0.8 * sum(len(line["text"]) for line in reading.lines)
    if not markdown or _share(" ".join(clear), _runs(markdown)) < _LEAST_SHARE:
        return None
    if is_all_clear and _share(_FORMULA.sub(" ", markdown), _runs(reading.text)) < _LEAST_SHARE:
        return None
    return _completed(_respelled(markdown, reading), clear)


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text).casefold()))


def _runs(text: str) -> set[str]:
    """Neither spacing nor the order of blocks changes many of a text's runs of letters."""
    letters = _letters(text)
    return {letters[start : start + _RUN] for start in range(len(letters))}


def _share(text: str, runs: set[str]) -> float:
    """Gives the share of the text's letters that are in one of these runs."""
    own = _letters(text)
    starts = (start for start in range(len(own)) if own[start : start + _RUN] in runs)
    found = {place for start in starts for place in range(start, min(len(own), start + _RUN))}
    return len(found) / len(own) if own else 1.0


def _completed(markdown: str, lines: list[str]) -> str:
    """Puts each line that the model has dropped before the block with the line that follows it."""
    blocks = re.findall(r"(?s)(`{3,}.*?\n`{3,}(?=\n\n|$)|.+?)(?:\n\n|$)", markdown)
    runs, place = [_runs(block) for block in blocks], len(blocks)
    everywhere, dropped = _runs(markdown), [list[str]() for _ in range(len(blocks) + 1)]
    for line in reversed([line for line in lines if len(_letters(line)) >= 6 and "=" not in line]):
        if _share(line, everywhere) < 0.5:
            dropped[place].insert(0, escaped(line))
        else:
            place = max(range(len(blocks)), key=lambda n: (_share(line, runs[n]), -abs(n - place)))
    parts = (
        part for own, block in zip(dropped, [*blocks, ""], strict=True) for part in ("\n".join(own), block)
    )
    return "\n\n".join(filter(None, parts))


def _respelled(markdown: str, reading: Reading) -> str:
    """Where the model has misread a word or a number of a PDF's own text, puts the PDF's in its place."""
    if reading.method == "ocr":
        return markdown
    page = _WORD.findall(" ".join(line["text"] for line in reading.lines if line["score"] == 1))
    words = list(_WORD.finditer(_FORMULA.sub(lambda found: " " * len(found[0]), markdown)))
    written = [word[0] for word in words]
    changes = difflib.SequenceMatcher(None, written, page, autojunk=False).get_opcodes()
    letters = "".join(page)
    for kind, start, stop, first, last in reversed(changes):
        if kind == "replace" and stop - start == last - first <= 3:
            for word, right in reversed(list(zip(words[start:stop], page[first:last], strict=True))):
                if word[0] not in letters and difflib.SequenceMatcher(None, word[0], right).ratio() >= 0.6:
                    markdown = markdown[: word.start()] + right + markdown[word.end() :]
    return markdown
