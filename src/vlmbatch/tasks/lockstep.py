"""Runs several pieces of work on one model side by side, so that their requests share a prefill."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, pairwise

from vlmbatch.engine.requests import Completion, Pool, Request, ResultT
from vlmbatch.errors import RowError
from vlmbatch.tasks.base import Work


def together(works: Iterable[Work[ResultT]]) -> Work[list[ResultT]]:
    """For work about the same media. Each round of it is one request."""
    return in_lockstep(list(works), is_one_group=True)


def in_lockstep(works: Sequence[Work[ResultT]], is_one_group: bool = False) -> Work[list[ResultT]]:
    """Requests that start with the same media become one."""
    replies: dict[Work[ResultT], Completion | Exception | None] = dict.fromkeys(works)
    results = {}
    while replies:
        groups: dict[object, dict[Work[ResultT], Request]] = defaultdict(dict)
        for work, reply in replies.items():
            try:
                request = work.throw(reply) if isinstance(reply, Exception) else work.send(reply)  # type: ignore[arg-type]
            except StopIteration as end:
                results[work] = end.value
                continue
            groups[is_one_group or _shared_start(request) or work][work] = request
        replies = {}
        for group in groups.values():
            replies |= zip(group, (yield from _joined(list(group.values()))), strict=True)
    return [results[work] for work in works]


def _shared_start(request: Request) -> Hashable:
    """Gives the `media_start` of its prompts, if all branches have the same; else None."""
    starts = {
        prompt.media_start if prompt.visuals == request.visuals and branch.goal != Pool("mean") else None
        for branch in request.branches
        for prompt in [branch.prompt]
    }
    return starts.pop() if len(starts) == 1 else None


def _joined(requests: list[Request]) -> Work[list[Completion | Exception]]:
    branches = [branch for request in requests for branch in request.branches]
    features = tuple(dict.fromkeys(name for request in requests for name in request.features))
    try:
        completion = yield Request(branches, requests[0].visuals, features)
    except RowError as error:
        if len(requests) == 1:
            return [error]
        apart: list[Completion | Exception] = []
        for request in requests:  # one step's failure must not be the others'
            apart += yield from _joined([request])
        return apart
    ends = accumulate((len(request.branches) for request in requests), initial=0)
    return [
        Completion(completion.results[start:end], completion.features, completion.prompt_tokens[start:end])
        for start, end in pairwise(ends)
    ]
