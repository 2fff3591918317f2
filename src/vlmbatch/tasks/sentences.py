"""Tidies a caption's prose: no filler at its start, no sentence twice, and no half sentence at its end."""

import re

_MEDIUM = r"(?:image|picture|photo|photograph|video|video clip|clip|audio|recording|scene)"
_THIS = r"(?:the|this|these)(?: given| provided)?"
_SHOW = r"(?:\w+ly )?(?:show|depict|display|feature|capture|portray|present|showcase|illustrate|contain)"
_FILLERS = (
    r"(?:sure|certainly|of course)[,.!]",
    r"here(?: is|'s|’s) [^.:\n]{0,60}:",
    r"(?:alt[ -]text|caption|description|answer):",
    rf"(?:in|on|within) {_THIS} {_MEDIUM}s?(?:,|(?= (?:there|we|i|you|it|an?|the|some|one|two|three) ))",
    r"(?:here,? )?(?:we|i|you|one) (?:can )?(?:see|observe|hear)(?: that)?",
    rf"{_THIS} {_MEDIUM}(?: {_SHOW}s|s {_SHOW})(?: us)?(?: that)?",
    rf"{_THIS} {_MEDIUM}s? (?:consists? of|(?:is|are) (?:of|about))",
    rf"(?:{_THIS} {_MEDIUM}|this|it) (?:is|appears to be)(?= (?:an?|the) )",
    r"(?:an? )?(?:image|picture|photo|photograph) (?:of|showing|depicting)",
    r"there (?:is|are)(?! no(?:t|thing)?\b)",
)
_FILLER = re.compile(rf"\A(?:(?:{'|'.join(_FILLERS)})\s+)+(?=\S)", re.IGNORECASE)
# "This aerial photo shows a port" says something of the photo, which "An aerial photo of a port" keeps.
_DESCRIBED = re.compile(rf"\Athis ((?:[\w-]+,? ){{1,4}}?{_MEDIUM}) {_SHOW}s ", re.IGNORECASE)
# The words that filler starts with, by the number of words after which it is clear whether they did.
_FIRST_WORDS = {
    5: "sure certainly of alt caption description answer a an image picture photo photograph there",
    8: "the this these in on within we i you one it",
    16: "here",
}
_SENTENCE_END = re.compile(r"""[.!?…]["”’')*]*(?=\s|\Z)|[。！？][”」』）]*""")
_NO_END = re.compile(r"(?:\b(?:Mr|Mrs|Ms|Dr|St|Mt|No|vs|approx|e\.g|i\.e|[A-Z])|^[\s#*]*\d+)\Z", re.MULTILINE)
_LONGEST_SENTENCE = 35  # words
_VALUE = re.compile(r"(?:[^\s.,]+ )?(?!is\.|are\.)(?:[^\s.]+|\S*\d\.\d\w*%?)\.")
_DANGLING = re.compile(
    r"(?:[\s,;:(–-]|\s(?:an?|the|and|or|of|with|in|on|at|to|for|by|from|is|are|that|which)\b)+\Z",
    re.IGNORECASE,
)


def tidy(text: str, is_cut_off: bool) -> str:
    """Gives the finished caption. One that was cut off within its first sentence is left so."""
    sentences, rest = _split(_without_filler(text))
    if is_cut_off and sentences:
        rest = ""
    return "".join(_distinct([*sentences, rest])).strip()


def settled(text: str) -> str:
    """Gives as much of an unfinished text as `tidy` will keep, however it goes on."""
    written, text = text, _without_filler(text)
    if _may_be_filler(text) or (text != written and " " not in text):  # the filler may have one more word
        return ""
    sentences, _ = _split(f"{text}_")  # a full stop at the very end may be that of "3.5"
    return "".join(_distinct(sentences)) or text


def with_full_stop(text: str) -> str:
    """Ends the last sentence of a text that the model finished without doing so."""
    return f"{text}." if text[-1:].isalnum() else text


def first_two(text: str, is_cut_off: bool) -> str:
    """Gives the finished caption, of two sentences at most. A rambling one is not waited for."""
    written = split(_without_filler(text))[:2]
    if len(written) == 2 and (is_cut_off or is_past_two(text)):
        written = written if is_whole(written[1]) else written[:1]
    return "".join(_distinct(written)).strip()


def is_past_two(text: str) -> bool:
    """Tells whether a third sentence has begun, or the second has grown too long."""
    written = split(text)
    return len(written) > 2 or (len(written) == 2 and len(written[1].split()) > _LONGEST_SENTENCE)


def split(text: str) -> list[str]:
    """Gives the sentences, each with the space before it. The last may be unfinished."""
    sentences, rest = _split(text)
    return [*sentences, rest] if rest.strip() else sentences


def bare(text: str) -> str:
    """Takes the full stop from an answer of a word or two, which is a value and no sentence."""
    is_abbreviated = _NO_END.search(text[:-1]) and not text[:-1].isalnum()
    return text[:-1] if _VALUE.fullmatch(text) and not is_abbreviated else text


def shortened(text: str, limit: int) -> str:
    """Ends a text that is too long on a whole sentence, or else on a whole word."""
    if len(text) <= limit:
        return text
    whole = "".join(_split(text[: limit + 1] + "_")[0])
    if limit / 2 <= len(whole) <= limit:
        return whole
    words = text[: limit + 1].rpartition(" ")[0] or text[:limit]
    return _DANGLING.sub("", words) or words


def is_whole(text: str) -> bool:
    """Tells whether a text ends where a sentence does."""
    sentences, rest = _split(text)
    return bool(sentences) and not rest.strip()


def _without_filler(text: str) -> str:
    rest = _FILLER.sub("", text)
    rest = _DESCRIBED.sub(lambda found: f"{'An' if found[1][0] in 'aeiou' else 'A'} {found[1]} of ", rest)
    return text if rest == text else rest[0].upper() + rest[1:]


def _may_be_filler(text: str) -> bool:
    first, *others = re.split(r"[^a-z]", text.lower(), maxsplit=1)
    return any(
        word == first or (word.startswith(first) and not others)
        for count, words in _FIRST_WORDS.items()
        if len(text.split()) < count
        for word in words.split()
    )


def _split(text: str) -> tuple[list[str], str]:
    """Gives the whole sentences, each with the space before it, and what follows the last."""
    sentences, start = [], 0
    for end in _SENTENCE_END.finditer(text):
        if not (end[0] == "." and _NO_END.search(text, start, end.start())):
            sentences.append(text[start : end.end()])
            start = end.end()
    return sentences, text[start:]


def _distinct(sentences: list[str]) -> list[str]:
    first: dict[str, str] = {}
    for sentence in sentences:
        first.setdefault(sentence.strip().casefold(), sentence)
    return list(first.values())
