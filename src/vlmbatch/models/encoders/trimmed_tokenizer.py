"""Builds a tokenizer that has only the part of a large BPE vocabulary that one text can use.

SigLIP 2's tokenizer takes two seconds to parse, which is more than the rest of a one-photo run. BPE only ever
joins neighbouring pieces of a text, so the tokens that are no part of the text, and their merges, can go.
"""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from xxhash import xxh3_64_intdigest

from vlmbatch.cache import Fields, cached


def trimmed_tokenizer(file: Path, identity: str, text: str) -> Tokenizer | None:
    """Gives None for a kind of tokenizer that cannot be trimmed. `identity` must cover the file."""
    index = cached("weights", ("vocabulary", identity), lambda: _index(json.loads(file.read_bytes())))
    if not index:
        return None
    text, hashes = text.replace(" ", index["space"]), index["hashes"]
    parts = list({text[at : at + size + 1] for at in range(len(text)) for size in range(index["longest"])})
    wanted = _hashes(parts)
    places = np.searchsorted(hashes, wanted).clip(max=len(hashes) - 1)
    found = np.flatnonzero(hashes[places] == wanted)
    vocabulary = index["always"] | {parts[one]: int(index["ids"][places[one]]) for one in found}
    tokens = {number: token for token, number in vocabulary.items()}
    merges = index["merges"][np.isin(index["merges"][:, 2], list(tokens))].tolist()
    pairs = [[tokens[left], tokens[right]] for left, right, _ in merges if {left, right} <= tokens.keys()]
    settings = index["settings"]
    model = settings["model"] | {"vocab": vocabulary, "merges": pairs}
    return Tokenizer.from_str(json.dumps(settings | {"model": model}))


def _index(settings: Fields) -> Fields:
    """Converts the vocabulary to arrays. It is empty unless the only change to a text is of its spaces."""
    model, normaliser = settings["model"], settings.get("normalizer") or {}
    if (
        model.get("type") != "BPE"
        or model.get("continuing_subword_prefix")
        or model.get("end_of_word_suffix")
        or normaliser.get("pattern") != {"String": " "}
        or (settings.get("pre_tokenizer") or {"type": "Split"})["type"] != "Split"
    ):
        return {}
    vocabulary = model.pop("vocab")
    pairs = [pair.split(" ") if isinstance(pair, str) else pair for pair in model.pop("merges")]
    merges = [(vocabulary[left], vocabulary[right], vocabulary[left + right]) for left, right in pairs]
    always = [model.get("unk_token"), *(f"<0x{byte:02X}>" for byte in range(256))]
    hashes = _hashes(list(vocabulary))
    order = np.argsort(hashes)
    return {
        "settings": settings,
        "space": normaliser["content"],
        "longest": max(map(len, vocabulary)),
        "always": {token: vocabulary[token] for token in always if token in vocabulary}
        | {token["content"]: token["id"] for token in settings["added_tokens"]},
        "hashes": hashes[order],
        "ids": np.array(list(vocabulary.values()), np.int32)[order],
        "merges": np.array(merges, np.int32).reshape(-1, 3),
    }


def _hashes(tokens: list[str]) -> np.ndarray:
    return np.array([xxh3_64_intdigest(token.encode()) for token in tokens], np.uint64)
