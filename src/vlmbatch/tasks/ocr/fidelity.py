"""Hold a document model's Markdown against the plain reading, as such a model may drop or invent text."""

import difflib
import itertools
import re
import unicodedata

from vlmbatch.ocr import Reading
from vlmbatch.tasks.ocr.markdown import escaped

_WORD = re.compile(r"[^\W_]+(?:[.,]\d+)*")
_FORMULA = re.compile(r"\$\$.*?\$\$|\\[A-Za-z]+", re.DOTALL)
_LEGIBLE = 0.9  # the score from which a line is evidence
_LEAST_SHARE = 0.8
_RUN = 5  # letters
_MOST_MENDED = 12  # words in a row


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
    """Where the model has misread a few words of a PDF's own text, puts the PDF's in their place."""
    if reading.method == "ocr":
        return markdown
    page = "\n".join(line["text"] for line in reading.lines if line["score"] == 1)
    written = list(_WORD.finditer(_FORMULA.sub(lambda found: " " * len(found[0]), markdown)))
    printed = list(_WORD.finditer(page))
    own, theirs = ([word[0] for word in words] for words in (written, printed))
    matches = difflib.SequenceMatcher(None, own, theirs, autojunk=False).get_matching_blocks()[:-1]
    # A short word may agree by chance.
    anchors = [(a + n, b + n) for a, b, size in matches for n in range(size) if len(printed[b + n][0]) > 2]
    on_page, in_answer = _runs(page), _runs(markdown)
    for (a, b), (next_a, next_b) in reversed(list(itertools.pairwise(anchors))):
        start, stop = written[a].end(), written[next_a].start()
        wrong, right = markdown[start:stop], page[printed[b].end() : printed[next_b].start()]
        if not (_is_elsewhere(wrong, on_page) or _is_elsewhere(right, in_answer)):
            markdown = markdown[:start] + _mended(wrong, right) + markdown[stop:]
    return markdown


def _is_elsewhere(text: str, runs: set[str]) -> bool:
    """The two may have their blocks in another order, which is no fault."""
    return len(_letters(text)) >= 2 * _RUN and _share(text, runs) > 0.9


def _mended(wrong: str, right: str) -> str:
    """Takes what the model and the page have between the same two words."""
    own, theirs = _WORD.findall(wrong), _WORD.findall(right)
    if _letters(wrong) == _letters(right) or max(len(own), len(theirs)) > _MOST_MENDED or "$$" in wrong:
        return wrong
    pairs = list(zip(own, theirs, strict=False))
    if len(own) == len(theirs) and all(difflib.SequenceMatcher(None, *pair).ratio() >= 0.6 for pair in pairs):
        spellings = iter(theirs)
        return _WORD.sub(lambda _: next(spellings), wrong)
    text, ending, start_of_next = wrong.partition("\n")
    if ending:  # so the page's paragraph must end there too
        right, is_ended, rest = right.rpartition("\n")
        if not is_ended or _letters(rest) != _letters(start_of_next) or not (own and theirs):
            return wrong
    if re.search(r"[|$*`<\\\[]", text):  # it has markup that the page knows nothing of
        return wrong
    return re.sub(r"\S+", lambda word: escaped(word[0]), right.replace("\n", " ")) + ending + start_of_next
