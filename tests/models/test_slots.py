"""The tuned cache's slots: no two tokens share one, and slots that are only held ahead never fill it."""

import random

import numpy as np
import pytest

pytest.importorskip("llvmlite")

from vlmbatch.models.ops.tuned import SlotPool
from vlmbatch.models.packed import Slots

SIZE = 200


def sequence():
    return Slots(None, np.zeros(0, int), 0, {})


def test_sequences_that_generate_in_turns_each_get_a_run_of_slots():
    pool, pair = SlotPool(SIZE), [sequence(), sequence()]
    for _ in range(8):
        for one in pair:
            pool.extend(one, 1, run=8)
    assert [one.slots.tolist() for one in pair] == [list(range(8)), list(range(8, 16))]


@pytest.mark.parametrize("seed", range(5))
def test_the_pool_is_full_only_when_every_slot_holds_a_token(seed):
    chance, pool, running, refused = random.Random(seed), SlotPool(SIZE), [sequence() for _ in range(9)], 0
    for _ in range(600):
        one, action, count = chance.choice(running), chance.random(), chance.randint(1, 12)
        if action < 0.08:
            pool.release(one)
            running[running.index(one)] = sequence()
        elif action < 0.25 and len(one.slots) >= count:
            pool.rewind(one, count)
            one.slots = one.slots[:-count]
        elif sum(len(each.slots) for each in running) + count > SIZE:
            refused += 1
            with pytest.raises(MemoryError):
                pool.extend(one, count, run=32)
        else:
            pool.extend(one, count, run=chance.choice([0, 32]))
        used = np.concatenate([each.slots for each in running]).tolist()
        assert len(set(used)) == len(used) and set(used) <= set(range(SIZE))
    assert refused
