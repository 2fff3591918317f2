"""From a query's words to RE2 patterns, in which its characters are only ever literals.

To fold the case and accents of every row would take longer than to search them, so the patterns have the
variants instead.
"""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain, pairwise
from typing import NamedTuple

# What a word scores: as typed, in another form, with look-alike letters, and with one letter off.
EXACT, OTHER_FORM, MISREAD, NEAR = 1.0, 0.9, 0.8, 0.7

_SHORTEST_NEAR, _LONGEST_NEAR = 6, 30  # letters; "horse" is one from "house"
_SHORTEST_HALVED, _LONGEST_PHRASE = 10, 200
_SHORTEST_JOINED = 8  # characters of several words that may be read as one
_SMALL_WORDS = {"a", "an", "and", "at", "in", "is", "of", "on", "the", "to", "with"}

_LETTERS = (
    r"A-Za-z\x{C0}-\x{D6}\x{D8}-\x{F6}\x{F8}-\x{DFF}\x{10A0}-\x{10FF}\x{1E00}-\x{1FFF}"  # of spaced scripts
)
_MARKS = r"\x{300}-\x{36F}\x{591}-\x{5C7}\x{64B}-\x{65F}"
_GAP = rf"[^0-9{_LETTERS}]"
_IN_NUMBER = ".,'’"
_SPACES = r" \x{A0}\x{2009}\x{202F}"
_GROUPED = re.compile(r"[0-9]{1,3}(\s[0-9]{3})+([.,][0-9]+)?")
_MARK = re.compile("[\u0300-\u036f\u0591-\u05c7\u064b-\u065f]")
_UNSPACED = re.compile("[\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u2e80-\U0003ffff]")
_UNDECOMPOSED = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "ı": "i", "æ": "ae", "œ": "oe"})
_ALIKE_DIGITS = (
    "0o",
    "0d",
    "0q",
    "1l",
    "1i",
    "2z",
    "5s",
    "6g",
    "6b",
    "8b",
    "9g",
    "9q",
    "li",
    "l|",
    "i|",
    "1|",
)
_ALIKE_LETTERS = (
    "ce",
    "uv",
    "gq",
    "hb",
    "ao",
    "ft",
    "ij",
    "vy",
    "od",
    "oq",
    "cg",
    "mn",
    "un",
    "rn m",
    "vv w",
    "cl d",
)


class QueryWord(NamedTuple):
    """A part of a query between spaces."""

    tiers: list[tuple[float, str]]  # a score and its pattern, the best first
    is_needed: bool

    @property
    def any_tier(self) -> str:
        return _either(pattern for _, pattern in self.tiers)


class WordQuery:
    """`phrase` finds the `words` in their order, and `joined` finds them also without their spaces."""

    def __init__(self, text: str) -> None:
        typed = list(dict.fromkeys(parts := unicodedata.normalize("NFC", text).split()))
        is_small = [
            part in _SMALL_WORDS or part.lower() in _SMALL_WORDS - {"a"} or not _runs(part) for part in typed
        ]
        is_small[0] |= typed[0] == "A"
        needed = [all(is_small) or not small for small in is_small]
        words = [QueryWord(_tiers(part), is_needed) for part, is_needed in zip(typed, needed, strict=True)]
        self.words = sorted(words, key=lambda word: (not word.is_needed, -len(word.tiers[0][1])))
        self.phrase = self.joined = None
        if len(parts) > 1 and len(text) <= _LONGEST_PHRASE and (runs := _runs(" ".join(parts))):
            self.phrase = _bounded(
                f"{_GAP}+".join(map(_spelled, filter(None, map(_core, parts)))), runs, is_strict=True
            )
            if len("".join(runs)) >= _SHORTEST_JOINED or _GROUPED.fullmatch(text):
                loose = [_runs(part) for part in parts]
                self.joined = _bounded(
                    f"{_GAP}*".join(_punctuated(one, _spelled) for one in loose if one), runs
                )


def folded(text: str) -> str:
    """Gives it in lower case and without accents."""
    bare = _MARK.sub("", unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold()))
    return unicodedata.normalize("NFC", bare).translate(_UNDECOMPOSED)


def _runs(text: str) -> list[str]:
    """Gives its runs of digits and its runs of letters."""
    letters = "".join(one if unicodedata.category(one)[0] in "LMN" else " " for one in folded(text))
    return re.findall(r"[0-9]+|[^0-9 ]+", letters)


def _core(typed: str) -> str:
    """Gives a word folded, and without the punctuation around it."""
    text, runs = folded(typed), _runs(typed)
    return text[text.index(runs[0]) : text.rindex(runs[-1]) + len(runs[-1])] if runs else ""


def _tiers(typed: str) -> list[tuple[float, str]]:
    if not (runs := _runs(typed)):
        return [(EXACT, _spelled(folded(typed) or typed))]
    size = len("".join(runs))
    # Not all that folds, such as ㈱ or ², is among the variants.
    literal = [] if typed.isascii() else ["".join(map(_literal, typed))]
    tiers = [(EXACT, _bounded(_either([_spelled(_core(typed)), *literal]), runs, is_strict=True))]
    if size > _LONGEST_PHRASE:
        return tiers
    is_word = len(runs) == 1 and not runs[0].isdigit()
    zeros, plural = "0*" * runs[0].isdigit(), "(?:[eE]?[sS])?" * (is_word and size > 2)
    tiers.append((OTHER_FORM, _bounded(zeros + _punctuated(runs, _spaced) + plural, runs)))
    if size >= 3 + runs[0].isdigit():
        tiers.append((MISREAD, _bounded(_punctuated(runs, functools.partial(_misread, size=size)), runs)))
    if any(_is_long_word(run) for run in runs):
        near = _bounded(_punctuated(runs, _near), runs)
        tiers.append((NEAR, _either([near, _spelled(runs[0])]) if is_word else near))  # OCR drops spaces
    return tiers


def _bounded(pattern: str, runs: list[str], is_strict: bool = False) -> str:
    """A number is never part of a longer one. Strictly, it touches no letter and has no further decimals."""

    def edge(character: str, is_start: bool) -> str:
        end = "^" if is_start else "$"
        if _UNSPACED.match(character):
            return ""
        other, mark = f"(?:{end}|[^0-9])", f"[{_IN_NUMBER}]"
        if not character.isdigit():
            return f"(?:{end}|{_GAP if is_strict else f'[^{_LETTERS}]'})"
        if is_strict:
            stop = other + mark if is_start else mark + other
        elif not is_start:  # decimals or a year may follow, but no thousands
            stop = f"{mark}(?:[0-9]{{0,2}}{other}|[0-9]{{4}})"
        elif len(runs[0]) % 3 == 0 or (len(runs) == 1 and len(runs[0]) < 3):  # as thousands or decimals are
            stop = other + mark
        else:
            return other
        return f"(?:{end}|[^{_IN_NUMBER}0-9{_LETTERS * is_strict}]|{stop})"

    return f"{edge(runs[0][0], True)}(?:{pattern}){edge(runs[-1][-1], False)}"


def _punctuated(runs: list[str], spell: Callable[[str], str]) -> str:
    """Any marks may stand between runs. Between digits some must, or 12.50 would find 1250."""
    pattern = spell(runs[0])
    for before, run in pairwise(runs):
        is_apart = before.isdigit() and run.isdigit()
        is_long = len("".join(runs) if len(run) > 3 else before + run) >= _SHORTEST_JOINED
        if not is_apart or len(run) == 3 or is_long:
            pattern += f"{_GAP}{{0,3}}"
        else:
            pattern += rf"[ \t]?[^\s0-9{_LETTERS}][ \t]?"
        pattern += spell(run)
    return pattern


def _spaced(run: str) -> str:
    """A long number may be printed in groups, and any number with marks between its thousands."""
    if _UNSPACED.match(run):
        return r"\s*".join(_units(run))
    if not run.isdigit():
        return _spelled(run)

    def gap(left: int) -> str:
        gaps = [f"[{_SPACES}{_IN_NUMBER}]"] * (left % 3 == 0) + [f"[{_SPACES}-]"] * (len(run) > 5)
        if len(run) >= _SHORTEST_JOINED:  # a telephone number or a date, but no sum with decimals
            gaps += [r"/|\) ?", *[r"\."] * (left > 2)]
        return f"(?:{'|'.join(gaps)})?" if gaps and left < len(run) else ""

    return "".join(gap(len(run) - at) + unit for at, unit in enumerate(_units(run)))


def _misread(run: str, size: int) -> str:
    """No digit passes for another. A short run keeps one of its ends, or 1055 would find "loss"."""
    pairs = (*_ALIKE_DIGITS, *(_ALIKE_LETTERS if len(run) >= _SHORTEST_NEAR else ()))
    alike = _units(run, pairs)
    if size >= _SHORTEST_NEAR or len(run) == 1:
        return "".join(alike)
    exact = _units(run)
    return _either(["".join([exact[0], *alike[1:]]), "".join([*alike[:-1], exact[-1]])])


def _near(run: str) -> str:
    """One letter may be wrong, missing or added, and in a very long word one in each half."""
    if not _is_long_word(run):
        return _spelled(run)
    is_long = len(run) >= _SHORTEST_HALVED
    units = [unit for letter in run for unit in _units(letter, _ALIKE_DIGITS if is_long else ())]
    middle = len(units) // 2
    return "".join(map(_with_one_edit, [units[:middle], units[middle:]] if is_long else [units]))


def _with_one_edit(units: list[str]) -> str:
    if not units:
        return r"\S?"
    first, rest = units[0], "".join(units[1:])
    return _either([first + _with_one_edit(units[1:]), rf"(?:\S?|(?:.|-\s+){first}){rest}"])


def _is_long_word(run: str) -> bool:
    return _SHORTEST_NEAR <= len(run) <= _LONGEST_NEAR and not (run.isdigit() or _UNSPACED.match(run))


def _spelled(text: str) -> str:
    return "".join(_units(text))


def _units(text: str, alike: tuple[str, ...] = ()) -> list[str]:
    """Gives a pattern for each character of a folded text, or for a few that may be written as one."""
    units, at, variants = [], 0, _variants()
    while at < len(text):
        longer = (text[at : at + size] for size in (3, 2))
        piece = next(
            (one for one in longer if len(one) > 1 and (one in variants or _others(one, alike))), text[at]
        )
        spellings = [piece, *_others(piece, alike)]
        plain = "".join(_any_of([one, *_others(one, alike)]) for one in piece)
        singles = [one for one in spellings if len(one) == 1 or one in variants]
        doubles = ["".join(_any_of([letter]) for letter in one) for one in spellings[1:] if len(one) > 1]
        units.append(_either([plain, *([_any_of(singles)] if len(piece) > 1 and singles else []), *doubles]))
        at += len(piece)
    return units


def _others(piece: str, alike: tuple[str, ...]) -> list[str]:
    pairs = (pair.split() if " " in pair else list(pair) for pair in alike)
    return [other for pair in pairs if piece in pair for other in pair if other != piece]


def _any_of(pieces: list[str]) -> str:
    """Matches one character that folds to any of `pieces`, with the accents that follow it."""
    own = (one for piece in pieces if len(piece) == 1 for one in (piece, piece.upper()) if len(one) == 1)
    characters = sorted({*own, *(one for piece in pieces for one in _variants().get(piece, ()))})
    pattern = "[" + "".join(map(_literal, characters)) + "]"
    if len(apart := unicodedata.normalize("NFD", pieces[0])) > len(pieces[0]):  # such as Hangul from a Mac
        pattern = _either([pattern, "".join(map(_literal, apart))])
    return pattern + f"[{_MARKS}]*" * pieces[0].isalpha()


@functools.cache
def _variants() -> dict[str, list[str]]:
    """Gives the characters that fold to each piece of text."""
    found = defaultdict(list)
    blocks = (0xB5, 0xB6), (0xC0, 0x1000), (0x1E00, 0x2000), (0xFB00, 0xFB07), (0xFF01, 0xFF9E)
    for character in map(chr, chain.from_iterable(range(*block) for block in blocks)):
        if (piece := folded(character)) != character and piece and " " not in piece:
            found[piece].append(character)
    return dict(found)


def _literal(character: str) -> str:
    return rf"\x{{{0xFFFD if 0xD800 <= ord(character) < 0xE000 else ord(character):X}}}"


def _either(patterns: Iterable[str]) -> str:
    choices = list(patterns)
    return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"
