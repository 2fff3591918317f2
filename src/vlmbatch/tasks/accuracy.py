"""How predicted labels compare with the true ones."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from vlmbatch.results.checks import label_key
from vlmbatch.tasks.templates import cell_items, cell_text

_CONFUSIONS = 5


class Accuracy:
    """Letter case and spacing do not count. Rows that have no truth are left out."""

    def __init__(self, labels: Iterable[str] = ()) -> None:
        self._labels = label_names(list(labels), False)
        self._unknown: Counter[str] = Counter()  # true labels that could not be chosen
        self._rows = self._right = self._untold = 0
        self._confused: Counter[tuple[str, str]] = Counter()
        self._sets: Counter[str] = Counter()

    def add(self, truth: Any, predicted: Any) -> None:
        """`predicted` is a label, None where the row got none, or a list of them for multi-label."""
        is_set = isinstance(predicted, list | tuple)
        true, found = label_names(truth, is_set), label_names(predicted, False)
        if not true and not (is_set and cell_items(truth) == []):
            self._untold += 1
            return
        missed = [name for key, name in true.items() if key not in found]
        added = [name for key, name in found.items() if key not in true]
        self._rows += 1
        self._unknown.update(
            name for key, name in true.items() if key not in self._labels and key not in found
        )
        if is_set:
            self._sets.update(hit=len(true) - len(missed), true=len(true), found=len(found))
        # Where one label is chosen and several are true, any of them is right.
        if not added and (not missed or (found and not is_set)):
            self._right += 1
        else:
            self._confused[", ".join(missed) or "(none)", ", ".join(added) or "(none)"] += 1

    def lines(self) -> list[str]:
        if not self._rows:
            return ["Accuracy: no row has a true label."]
        untold = f"; {self._untold} without a true label left out" if self._untold else ""
        lines = [f"Accuracy: {self._right / self._rows:.1%} ({self._right} of {self._rows}{untold})"]
        if self._labels and self._unknown:
            names = [f"{name!r} ({count})" for name, count in self._unknown.most_common(_CONFUSIONS)]
            more = f" and {len(self._unknown) - len(names)} more" if len(self._unknown) > len(names) else ""
            lines.append(
                f"True labels that are not among the labels to choose from: {', '.join(names)}{more}"
            )
        if self._sets:
            precision, recall = (self._sets["hit"] / max(1, self._sets[key]) for key in ("found", "true"))
            lines.append(f"Of single labels: precision {precision:.1%}, recall {recall:.1%}")
        if worst := sorted(self._confused.items(), key=lambda pair: (-pair[1], pair[0]))[:_CONFUSIONS]:
            lines.append("Most confused (true -> predicted):")
            lines += [f"  {true} -> {found}: {count}" for (true, found), count in worst]
        return lines


def label_names(cell: Any, splits: bool) -> dict[str, str]:
    """The labels in a cell, by the form in which they are compared."""
    items = cell_items(cell)
    if splits and isinstance(cell, str) and items == [cell]:
        items = re.split("[,;|]", cell)
    texts = (cell_text(int(one) if isinstance(one, float) and one.is_integer() else one) for one in items)
    names = (" ".join(text.split()) for text in texts)
    return {label_key(name): name for name in names if name}
