"""Learns labels from the vectors of a few examples: a linear probe, weighed against the labels' words."""

import itertools

import numpy as np

_RIDGE = 0.05  # as a share of the examples' variance; it grows with their number beyond 16
_WORD_WEIGHTS = (1, 0.5, 0.25, 0.1, 0)
_PROBE_SCALES = 2.0 ** np.linspace(-3, 2, 21)  # times the usual one
_MOST_TUNING_ROWS = 1000
# On a scale from unrelated images (0) to the same image (1): from where a row resembles a label's examples,
# and the logit of one step.
_RESEMBLANCE, _RESEMBLANCE_SLOPE = 0.27, 20
_UNRELATED_COSINE = 0.45  # SigLIP's; it is used where all examples have one label, and so cannot tell it


class LinearProbe:
    """Ridge regression tells apart the labels that have examples, which are called taught here.

    The examples cannot say whether a row has one of those labels at all. That is decided by the better of the
    labels' words and the row's resemblance to their examples.
    """

    def __init__(
        self, vectors: np.ndarray, truth: np.ndarray, words: np.ndarray | None, multi_label: bool
    ) -> None:
        """`truth` and the logits of the `words` are [example, label]."""
        self._taught, self._multi_label = np.flatnonzero(truth.any(axis=0)), multi_label
        self._count, self._truth = truth.shape[1], truth[:, self._taught]
        self._vectors, self._centre = vectors.astype(np.float32), vectors.mean(axis=0)
        self._measure_resemblance()
        left_out = self._fit(vectors - self._centre)
        taught_words = None if words is None else words[:, self._taught]
        self._word_weight, self._scale = self._tune(left_out, taught_words)

    def logits(self, vector: np.ndarray, words: np.ndarray | None) -> np.ndarray:
        """Gives every label's logit, from a row's vector and the logits of the words."""
        logits = np.full(self._count, -np.inf) if words is None else words.copy()
        probed = np.einsum("dl,d->l", self._weights, vector - self._centre) + self._shares
        worded = 0 if words is None else words[self._taught]
        mixed = self._word_weight * worded + self._scale * (probed - 0.5)
        resemblance = self._resemblance(np.einsum("ed,d->e", self._vectors, vector.astype(np.float32)))
        fits = (resemblance - self._thresholds) * self._slope
        fits = fits if words is None else np.maximum(fits, worded)
        if self._multi_label:
            # A label that every example has cannot be learnt by contrast.
            logits[self._taught] = np.where(self._shares < 1, np.minimum(mixed, fits), fits)
        else:
            logits[self._taught] = np.logaddexp.reduce(fits) + mixed - np.logaddexp.reduce(mixed)
        return logits

    def _fit(self, centred: np.ndarray) -> np.ndarray:
        """Fits the weights, and gives what a fit without each example would predict for it."""
        count, self._shares = len(centred), self._truth.mean(axis=0)
        ridge = max(1e-9, _RIDGE * (centred**2).sum() / min(count, 16))
        left, values, right = np.linalg.svd(centred, full_matrices=False)
        self._weights = right.T * (values / (values**2 + ridge)) @ (left.T @ (self._truth - self._shares))
        leverage = 1 / count + left**2 @ (values**2 / (values**2 + ridge))
        errors = self._truth - self._shares - centred @ self._weights
        return self._truth - errors / np.maximum(1 - leverage, 1e-9)[:, None]

    def _tune(self, left_out: np.ndarray, words: np.ndarray | None) -> tuple[float, float]:
        """Picks the weights that best predict each example from the others. Few examples move them little."""
        usual = 12 if self._multi_label else 6 + 8 * np.log(len(self._taught))
        usual_word_weight = min(1, 2 / self._truth.sum(axis=0).min())  # more examples need less of the words
        # A label's only example cannot be predicted from the others.
        is_testable = (self._truth.sum(axis=0) > 1) & (self._shares < 1)
        rows = np.flatnonzero(~(self._truth & ~is_testable).any(axis=1) | self._multi_label)
        rows = rows[:: 1 + len(rows) // _MOST_TUNING_ROWS]
        truth, probed = self._truth[rows], left_out[rows] - 0.5
        worded = 0 if words is None else words[rows]

        def loss(weights: tuple[float, float]) -> float:
            logits = weights[0] * worded + weights[1] * probed
            if self._multi_label:
                losses = np.logaddexp(0, np.where(truth, -logits, logits))[:, is_testable]
            else:
                true_logits = logits.max(axis=1, where=truth, initial=-np.inf)
                losses = np.logaddexp.reduce(logits, axis=1) - true_logits
            prior = 4 * abs(weights[0] - usual_word_weight) + 2 * np.log(weights[1] / usual) ** 2
            return float(losses.sum() + prior)

        return min(itertools.product(_WORD_WEIGHTS, usual * _PROBE_SCALES), key=loss)

    def _resemblance(self, cosines: np.ndarray) -> np.ndarray:
        """Gives for each taught label the value half way between its examples' mean and largest cosine."""
        own = [cosines[members] for members in self._members]
        return np.array([(one.mean() + one.max()) / 2 for one in own])

    def _measure_resemblance(self) -> None:
        self._members = [np.flatnonzero(column) for column in self._truth.T]
        means = np.array([self._vectors[members].mean(axis=0) for members in self._members])
        between = (means @ means.T)[~np.eye(len(means), dtype=bool)]
        unrelated = min(float(between.mean()), 0.999) if len(between) else _UNRELATED_COSINE
        self._slope = _RESEMBLANCE_SLOPE / (1 - unrelated)
        self._thresholds = np.full(len(means), unrelated + _RESEMBLANCE * (1 - unrelated))
        # The examples of a label such as "blurry" hardly resemble each other, so less is asked of a row.
        for label, members in enumerate(self._members):
            if len(members) > 3:
                own = self._vectors[members[:_MOST_TUNING_ROWS]]
                cosines = (own @ own.T)[~np.eye(len(own), dtype=bool)].reshape(len(own), -1)
                usual = (cosines.mean(axis=1) + cosines.max(axis=1)) / 2
                self._thresholds[label] = min(self._thresholds[label], usual.mean() - 2.5 * usual.std(ddof=1))
