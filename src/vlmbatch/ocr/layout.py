"""Put strips of text in reading order: columns of prose one after the other, and all else row by row."""

import itertools
import math
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vlmbatch.ocr.strips import Strip, main_angle

_LONG = 20  # letters in a line that may be prose
_BREAK = 0.8  # the space that two blocks have between them beyond two lines, in heights of a line


@dataclass(slots=True)
class _Placed:
    """A strip on the straightened page."""

    strip: Strip
    rank: int
    left: float
    right: float
    y: float
    height: float
    is_wrapped: bool = False  # it is a full line of a paragraph that goes on below

    @property
    def top(self) -> float:
        return self.y - self.height / 2

    @property
    def bottom(self) -> float:
        return self.y + self.height / 2


_Pieces = list[_Placed]


def in_reading_order(strips: Sequence[Strip], ordered: int = 0) -> list[list[Strip]]:
    """Gives the strips of each line. The first `ordered` are in a file's own order, which settles doubts."""
    angle = main_angle(strips)
    level = [math.cos(one.angle - angle) > 0.8 for one in strips]
    pieces = _straightened(list(itertools.compress(strips, level)), angle, sum(level[:ordered]))
    _mark_wrapped(pieces)
    lines = [[piece.strip for piece in row] for block in _blocks(pieces) for row in _rows(block)]
    others = [one for one, is_level in zip(strips, level, strict=True) if not is_level]
    return lines + (in_reading_order(others) if lines and others else [[one] for one in others])


def _straightened(strips: list[Strip], angle: float, ordered: int) -> _Pieces:
    """In a photo, the lines' slope changes down the page, so each strip takes that of its neighbours."""
    if not strips:
        return []
    cos, sin = math.cos(angle), math.sin(angle)
    x, y, length, height, own = np.array([(s.x, s.y, s.length, s.height, s.angle) for s in strips]).T
    x, y, slopes = x * cos + y * sin, y * cos - x * sin, np.tan(own - angle)
    long = np.flatnonzero(length > 5 * height)[:: len(strips) // 500 + 1]
    nearness = np.exp(-(((y[:, None] - y[long]) / (4 * np.median(height))) ** 2))
    weights = nearness * (length[long] / height[long]) ** 2
    y = y - (x - np.median(x)) * (weights @ slopes[long]) / (weights.sum(axis=1) + 100)
    kinds = Counter(unicodedata.bidirectional(one.text[len(one.text) // 2]) for one in strips)
    x *= -1 if kinds["R"] + kinds["AL"] > kinds["L"] else 1  # Hebrew and Arabic start at the right
    # Without the room around the letters, and what a strip may reach into a narrow gutter.
    half = np.maximum(length - 1.5 * height, 0.3 * length) / 2
    lean = _lean((x - half)[long], y[long], float(np.median(height)))
    left, right = (side - np.polyval(lean, side) * (y - np.median(y)) for side in (x - half, x + half))
    sides = zip(left.tolist(), right.tolist(), y.tolist(), (0.8 * height).tolist(), strict=True)
    return [_Placed(strips[n], n if n < ordered else -1, *own) for n, own in enumerate(sides)]


def _lean(starts: np.ndarray, levels: np.ndarray, height: float) -> np.ndarray:
    """In a photo, margins lean and converge. Gives their slope as a polynomial of the place across."""
    found = []
    for start, level in list(zip(starts, levels, strict=True))[:: len(starts) // 40 + 1]:
        across, down = starts - start, levels - level
        is_in_margin = (abs(down) > 3 * height) & (abs(down) < 15 * height) & (abs(across) < 0.2 * abs(down))
        slopes = np.sort(across[is_in_margin] / down[is_in_margin])
        if len(slopes) >= 4 and slopes[-1 - len(slopes) // 4] - slopes[len(slopes) // 4] < 0.03:
            found.append((start, slopes[len(slopes) // 2]))
    if len(found) < 4:
        return np.zeros(1)
    places, slopes = np.array(found).T
    return np.polyfit(places, slopes, int(places.std() > 4 * height))


def _mark_wrapped(pieces: _Pieces) -> None:
    left, right, y = np.array([(one.left, one.right, one.y) for one in pieces]).reshape(-1, 3).T
    for one in pieces:
        if _is_prose(one.strip.text):
            below = (y > one.y + 0.6 * one.height) & (y < one.y + 2.6 * one.height)
            overhang = np.maximum(one.left - left, right - one.right)
            is_under = (left < one.left + 4 * one.height) & (right > one.left) & (overhang < 4 * one.height)
            one.is_wrapped = bool((below & is_under).any())


def _is_prose(text: str) -> bool:
    wide = 0 if text.isascii() else sum(unicodedata.east_asian_width(letter) == "W" for letter in text)
    return len(text) + wide >= _LONG and not _is_figure(text)


def _is_figure(text: str) -> bool:
    return sum(map(str.isdigit, text)) > sum(map(str.isalpha, text)) * 0.6


def _blocks(pieces: _Pieces) -> list[_Pieces]:
    """Cuts at the gutter beside the most prose, and then again in what is above, beside and below it."""
    for x, beside in _gutters(pieces):
        for section in _sections(beside, x):
            left, right = (
                [one for one in section if one.right <= x],
                [one for one in section if one.right > x],
            )
            if _are_columns(left, right):
                inside, middle = set(map(id, section)), statistics.median(one.y for one in section)
                rest = [one for one in pieces if id(one) not in inside]
                above, below = (
                    [one for one in rest if one.y < middle],
                    [one for one in rest if one.y >= middle],
                )
                return [*_blocks(above), *_side_by_side(_blocks(left), _blocks(right)), *_blocks(below)]
    return [pieces] if pieces else []


def _gutters(pieces: _Pieces) -> list[tuple[float, _Pieces]]:
    """Gives each stretch of a vertical line that crosses no text, with the pieces beside it. Best first."""
    if not any(one.is_wrapped for one in pieces):
        return []
    pieces = sorted(pieces, key=lambda one: one.y)
    left, right, wrapped = np.array([(one.left, one.right, one.is_wrapped) for one in pieces]).T
    unit = statistics.median(one.height for one in pieces) / 4
    found: dict[tuple[int, int, int], tuple[tuple[float, ...], float, _Pieces]] = {}
    for x in (np.unique(np.floor(left / unit)) * unit).tolist():
        crossing = np.flatnonzero((left < x) & (right > x)).tolist()
        for after, stop in itertools.pairwise([-1, *crossing, len(pieces)]):
            if stop - after > 4:
                is_left, own = right[after + 1 : stop] <= x, wrapped[after + 1 : stop]
                prose, count = (own[is_left].sum(), own[~is_left].sum()), int(is_left.sum())
                if max(prose) >= 2 and 0 < count < len(own):
                    found[after, stop, count] = (
                        (min(prose), sum(prose), len(own)),
                        x,
                        pieces[after + 1 : stop],
                    )
    return [(x, beside) for _, x, beside in sorted(found.values(), key=lambda one: one[0], reverse=True)]


def _sections(pieces: _Pieces, x: float) -> list[_Pieces]:
    """Leaves out a header, a footer and any table that happen to leave the gutter free too."""
    blocks = _paragraphs(pieces)
    for end in (0, -1):
        if len(blocks) > 1 and len(rows := _rows(blocks[end])) == 1 and not _are_headings(rows[0], blocks, x):
            del blocks[end]
    runs = itertools.groupby(blocks, lambda block: _is_table(block, x))
    return [list(itertools.chain(*run)) for is_table, run in runs if not is_table]


def _are_headings(row: _Pieces, blocks: list[_Pieces], x: float) -> bool:
    """The headings of two columns start where their columns do."""
    starts = [one.left for block in blocks for one in block if one.left >= x]
    own = [one for one in row if one.left >= x]
    return bool(own) and len(own) < len(row) and own[0].left < min(starts) + 2 * own[0].height


def _paragraphs(pieces: _Pieces) -> list[_Pieces]:
    blocks: list[_Pieces] = []
    pieces, height = sorted(pieces, key=lambda one: one.top), statistics.median(one.height for one in pieces)
    bottoms = itertools.accumulate((one.bottom for one in pieces), max, initial=-math.inf)
    gaps = [one.top - bottom for one, bottom in zip(pieces, bottoms, strict=False)]
    leading = sorted(gap for gap in gaps if gap > -height / 2)
    usual = min(max(0, leading[len(leading) // 4]), 1.2 * height)
    for one, gap in zip(pieces, gaps, strict=True):
        if gap > usual + _BREAK * height:
            blocks.append([])
        blocks[-1].append(one)
    return blocks


def _is_table(block: _Pieces, x: float) -> bool:
    rows = _rows(block)
    ends = [(row[0].strip.text, row[-1].strip.text) for row in rows if row[0].right <= x < row[-1].right]
    # Prose beside a chart's axis or a formula is no list of prices.
    items = [price for item, price in ends if len(item) > 3 and not (item[0].islower() and _is_prose(item))]
    priced = sum("=" not in price and _is_figure(price) for price in items)
    labels = sum(_is_label(item) for item, _ in ends)
    return priced >= max(2, len(rows) / 2) or labels >= max(2, 0.9 * len(ends), 0.6 * len(rows))


def _is_label(text: str) -> bool:
    """Prose would go on in lower case somewhere, and an address would have a number."""
    return text[-1] == ":" or (text[0].isupper() and text.count(" ") < 4 and not re.search(r"[\d,.]", text))


def _are_columns(left: _Pieces, right: _Pieces) -> bool:
    """Both are prose, or one is and the other's lines pay no heed to it, as in a side bar."""
    if not (left and right):
        return False
    tops, bottoms = ([f(one.y for one in side) for side in (left, right)] for f in (min, max))
    if max(tops) > min(bottoms) or _take_turns(left, right):
        return False
    less, more = sorted((_rows(left), _rows(right)), key=_prose_lines)
    if _prose_lines(more) < 2:
        return False
    if _prose_lines(less) >= (1 if _prose_lines(more) >= 5 else 2):
        return True
    levels = np.array([row[0].y for row in more])
    aligned = sum(abs(levels - row[0].y).min() < 0.3 * row[0].height for row in less)
    figures = sum(_is_figure(row[-1].strip.text) for row in less)
    return len(less) >= 4 and aligned < 0.6 * len(less) and figures < len(less) / 3


def _prose_lines(rows: list[_Pieces]) -> int:
    """Counts the rows that are prose, and not a table's row with a long cell. Too few count as none."""
    running = [
        row
        for row in rows
        if any(one.is_wrapped for one in row)
        and _letters([[one for one in row if _is_prose(one.strip.text)]]) >= 0.8 * _letters([row])
    ]
    return len(running) if _letters(running) >= 0.3 * _letters(rows) else 0


def _letters(rows: list[_Pieces]) -> int:
    return sum(len(one.strip.text) for row in rows for one in row)


def _take_turns(left: _Pieces, right: _Pieces) -> bool:
    """In a chat, next to nothing is level with the other side."""
    few, many = sorted((left, right), key=len)
    levels = np.array([one.y for one in many])
    return sum(abs(levels - one.y).min() < one.height for one in few) < len(few) / 4


def _side_by_side(left: list[_Pieces], right: list[_Pieces]) -> list[_Pieces]:
    """Boxes in a grid may go across or down. Their numbers decide, or else a file's own order."""
    cards = [(side, card) for side in (0, 1) for block in (left, right)[side] for card in _cards(block)]
    numbers = [re.findall(r"^(\d{1,3})[.)] ", _rows(card)[0][0].strip.text) for _, card in cards]
    own = [[one.rank for one in card if one.is_wrapped and one.rank >= 0] for _, card in cards]
    for ranks in filter(all, ([list(map(int, found)) for found in numbers], own)):
        order = sorted(range(len(cards)), key=ranks.__getitem__)
        is_together = all(max(ranks[n]) < min(ranks[m]) for n, m in itertools.pairwise(order))
        goes_down = sorted(order, key=lambda n: cards[n][0]) == list(range(len(cards)))
        if order[0] == 0 and is_together and goes_down:
            return [cards[n][1] for n in order]
    return left + right


def _cards(column: _Pieces) -> list[_Pieces]:
    """Cuts at the widest gap between each two paragraphs of prose, so a heading stays with its text."""
    parts = _paragraphs(column)
    prose = [n for n, part in enumerate(parts) if any(one.is_wrapped for one in part)]
    cuts = [
        max(range(start + 1, stop + 1), key=lambda n: parts[n][0].top - parts[n - 1][-1].bottom)
        for start, stop in itertools.pairwise(prose)
    ]
    return [list(itertools.chain(*parts[a:b])) for a, b in itertools.pairwise([0, *cuts, len(parts)])]


def _rows(pieces: _Pieces) -> list[_Pieces]:
    """Joins the pieces that are most nearly level first. One above another never shares its row."""
    pieces = sorted(pieces, key=lambda one: one.y)
    pairs = []
    for n, one in enumerate(pieces):
        for m in range(n + 1, len(pieces)):
            other = pieces[m]
            if (offset := other.y - one.y) > 1.5 * one.height:
                break
            if offset < 0.55 * max(one.height, other.height):
                apart = max(one.left - other.right, other.left - one.right, 0)
                pairs.append((offset + 0.005 * apart, n, m))
    rows = [[n] for n in range(len(pieces))]
    for _, n, m in sorted(pairs):
        if rows[n] is not rows[m] and not any(_clash(pieces[a], pieces[b]) for a in rows[n] for b in rows[m]):
            rows[n] += (joining := rows[m])
            for member in joining:
                rows[member] = rows[n]
    distinct = ([pieces[n] for n in row] for row in {id(row): row for row in rows}.values())
    ordered = sorted(distinct, key=lambda row: sum(one.y for one in row) / len(row))
    return [sorted(row, key=lambda one: one.left) for row in ordered]


def _clash(one: _Placed, other: _Placed) -> bool:
    overlap, offset = min(one.right, other.right) - max(one.left, other.left), abs(one.y - other.y)
    is_stacked = overlap > 0.5 * min(one.right - one.left, other.right - other.left)
    return offset > (0.4 * min(one.height, other.height) if is_stacked else max(one.height, other.height))
