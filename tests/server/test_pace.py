"""The number of requests at once, against simulated servers on a simulated clock."""

import heapq
import random
import statistics

import pytest
from server.stand_in import long

from vlmbatch.server.pace import MOST_AT_ONCE, Pace


def simulate(slots, count, spread=0.0, refuses=False, slowing=0.0):
    """Gives the rate and the limits. A request takes about a second, and `slowing` more for each other."""
    pace, rng, now, sent, limits = Pace(None), random.Random(0), 0.0, [], []
    free = [0.0] * slots(0)
    for done in range(count):
        free = sorted(free)[: slots(done)] + [now] * (slots(done) - len(free))
        while len(sent) < pace.limit:
            ticket = pace.ticket(len(sent) + 1)
            if refuses and len(sent) >= len(free):
                pace.refused(ticket)
                break
            seconds = rng.uniform(1 - spread, 1 + spread) * (1 + slowing * len(sent))
            end = max(now + 0.02, heapq.heappop(free)) + seconds
            heapq.heappush(free, end)
            heapq.heappush(sent, (end, rng.random(), now, ticket))
        now, _, start, ticket = heapq.heappop(sent)
        pace.answered(ticket, now - start)
        limits.append(pace.limit)
    return count / now, limits


@pytest.mark.parametrize("spread", [0, 0.5])
@pytest.mark.parametrize("slots", [4, 32, *long(1, 11, 100)])
def test_it_keeps_the_slots_full_and_the_queue_short(slots, spread):
    rate, limits = simulate(lambda _: slots, count := 6000 + 60 * slots, spread)
    assert rate > 0.9 * slots and sorted(limits)[count // 2] <= 2 * slots + 3


def test_it_stays_near_a_limit_that_the_server_enforces():
    rate, limits = simulate(lambda _: 10, 3000, 0.3, refuses=True)
    assert rate > 9 and max(limits[200:]) <= 11


def test_it_fills_a_server_that_batches():
    rate, limits = simulate(lambda _: 1000, 10_000, 0.3, slowing=0.05)
    assert rate > 0.8 * 20 and max(limits) <= MOST_AT_ONCE


def test_it_follows_a_server_that_changes():
    _, limits = simulate(lambda done: 32 if 1000 < done < 5000 else 4, 9000, 0.2)
    assert statistics.median(limits[3000:5000]) >= 30 and statistics.median(limits[-1000:]) <= 12
