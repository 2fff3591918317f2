import json

import pytest
from server.stand_in import NAME, StandIn

from vlmbatch.server import client


@pytest.fixture
def stand_ins(monkeypatch):
    """Makes servers, for a client whose waits are short."""
    monkeypatch.setattr(client, "PATIENCE", dict.fromkeys(client.PATIENCE, 5))
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.002)
    made = []
    yield lambda: made.append(StandIn()) or made[-1]
    for one in made:
        one.ended.set()
        one.stop()


@pytest.fixture
def server(stand_ins):
    return stand_ins()


@pytest.fixture
def remote(desk, server):
    """Runs a command against the server. What it gives also has the `rows` of stdout."""

    def run(*arguments, model=NAME):
        done = desk(*arguments, "--server", server.url, "-m", model)
        done.rows = [json.loads(line) for line in done.out.splitlines()]
        return done

    return run
