"""One contestant in a process of its own. It takes a job as a line of JSON, and answers with one."""

import importlib
import json
import os
import resource
import sys
import time


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the answers
    module, settings = importlib.import_module(f"benchmarks.peers.{sys.argv[1]}"), json.loads(sys.argv[2])
    with module.contestant(**settings) as answer:
        print("{}", file=answers, flush=True)
        for line in sys.stdin:
            start = time.perf_counter()
            texts = answer(**json.loads(line))
            seconds = time.perf_counter() - start
            print(json.dumps({"seconds": seconds, "texts": texts}), file=answers, flush=True)
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(json.dumps({"peak": peak * (1 if sys.platform == "darwin" else 1024)}), file=answers, flush=True)


if __name__ == "__main__":
    main()
