import math

import numpy as np
import pytest

from vlmbatch.tasks.classify.precision import find_promise, rows_to_learn_from
from vlmbatch.tasks.classify.probe import LinearProbe


def promise(is_right, precision, scores=None):
    scores = np.linspace(1, 0.5, len(is_right)) if scores is None else np.array(scores)
    return find_promise(scores, np.array(is_right, bool), precision, 0, has_words=True)


@pytest.mark.parametrize(("precision", "count"), [(0.9, 150), (0.95, 300), (0.95, 1500)])
def test_the_promise_holds_over_200_draws_from_overlapping_classes(precision, count):
    rng = np.random.default_rng(0)
    truth = rng.integers(4, size=4000)
    vectors = 2.4 * np.eye(16)[truth] + rng.normal(size=(len(truth), 16)) + 1
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    learnt = 100
    probe = LinearProbe(vectors[:learnt], np.eye(4, dtype=bool)[truth[:learnt]], None, multi_label=False)
    logits = np.array([probe.logits(vector, None) for vector in vectors[learnt:]])
    scores = np.exp(logits.max(axis=1) - np.logaddexp.reduce(logits, axis=1))
    is_right = logits.argmax(axis=1) == truth[learnt:]
    assert is_right.mean() < precision - 0.03  # so labelling every row would break the promise
    kept, shares = [], []
    for _ in range(200):
        drawn = rng.integers(len(scores), size=count)
        min_score = find_promise(scores[drawn], is_right[drawn], precision, learnt, False).min_score
        if min_score < math.inf:
            kept.append(is_right[scores >= min_score].mean() >= precision)
            shares.append(np.mean(scores >= min_score))
    assert len(kept) >= 50 and np.mean(kept) >= 0.95 and np.mean(shares) > 0.3


def test_a_precision_that_the_labels_just_miss_is_seldom_promised():
    rng = np.random.default_rng(0)
    promised = [promise(rng.random(500) < 0.895, 0.9).min_score < math.inf for _ in range(400)]
    assert np.mean(promised) <= 0.05


def test_it_takes_59_right_rows_to_promise_95_percent():
    assert promise([True] * 59, 0.95).min_score == 0.5
    assert "at least 1 more" in promise([True] * 58, 0.95).message
    assert "at least 59 more" in promise([], 0.95).message
    assert "Lower --precision, or give at least 57 more" in promise([False, True], 0.95).message
    assert "Lower --precision" in promise([False, True] * 50, 0.95).message


def test_one_confident_mistake_among_many_rows_does_not_end_the_search():
    assert promise([False] + [True] * 999, 0.95).min_score == 0.5


def test_equal_scores_are_not_split():
    assert promise([True] * 70 + [False] * 30, 0.95, [1.0] * 100).min_score == math.inf


def test_most_rows_are_kept_for_the_check():
    assert [rows_to_learn_from(count, 0.95, has_words=True) for count in (60, 100, 300)] == [0, 12, 100]
    assert rows_to_learn_from(60, 0.95, has_words=False) == 20
