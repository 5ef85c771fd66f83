"""Runs the checks of ``targets/test_random_models.py`` on many seeds, and counts how each ends.

    python tests/seeds.py 1000

A worker takes one seed after another. With the runtimes that it starts, it is ended as soon as it
holds more memory than the cap, and a new one goes on. This reads /proc, so it needs Linux.
"""

import argparse
import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

GOOD = ("right", "right, with an op left float")
POLL_SECONDS, MOST_SECONDS = 0.02, 300


def run_seed(seed):
    import pytest
    from targets import test_random_models as checks

    from paddle_qat._export.formats import UnwritableError

    target = checks.target_for(seed)
    try:
        with pytest.MonkeyPatch.context() as patches:
            checks.check_on_a_fine_grid(target, seed, patches) if target else None
        with tempfile.TemporaryDirectory() as folder:
            result = checks.check_the_file(target, seed, Path(folder))
    except Exception as error:
        kinds = {AssertionError: "wrong", UnwritableError: "refused"}
        outcome = next((word for kind, word in kinds.items() if isinstance(error, kind)), "error")
        return outcome, f"{target}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    cures = [why for why in result.float_sites.values() if why.startswith("export left")]
    return GOOD[bool(cures)], f"{target}: {cures[0]}" if cures else ""


def work():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Paddle prints.
    import conftest  # noqa: F401

    for line in sys.stdin:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            print(json.dumps(run_seed(int(line))), file=answers, flush=True)


def bytes_held(pid):
    """By a process and its children. The libraries that they map are left out."""
    try:
        folder = Path(f"/proc/{pid}")
        resident, shared = map(int, (folder / "statm").read_text().split()[1:3])
        children = (folder / f"task/{pid}/children").read_text().split()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE") + sum(map(bytes_held, children))


class Worker:
    def __init__(self, cap):
        self.cap, self.peak, self.process = cap, 0, None

    def run(self, seed):
        self.process = self.process or subprocess.Popen(
            [sys.executable, __file__, "--worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        print(seed, file=self.process.stdin, flush=True)
        outcome, deadline = None, time.monotonic() + MOST_SECONDS
        while outcome is None:
            is_done = select.select([self.process.stdout], [], [], POLL_SECONDS)[0]
            held = bytes_held(self.process.pid)
            self.peak = max(self.peak, held)
            if held > self.cap or time.monotonic() > deadline:
                outcome = "over the cap" if held > self.cap else "too slow", ""
            elif is_done:
                outcome = json.loads(self.process.stdout.readline() or '["crashed", ""]')
        # What earlier seeds have left behind must not count against the next.
        if outcome[0] in ("over the cap", "too slow", "crashed") or held > 0.6 * self.cap:
            self.stop()
        return outcome

    def stop(self):
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError), self.process:
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process = None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", type=int, help="how many seeds")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--cap", type=float, default=2, help="of memory, in GB")
    options = parser.parse_args()
    worker, counts, start = Worker(options.cap * 1e9), Counter(), time.monotonic()
    try:
        for seed in range(options.first, options.first + options.count):
            outcome, detail = worker.run(seed)
            counts[outcome] += 1
            if outcome != GOOD[0]:
                print(f"seed {seed}: {outcome}. {detail}", flush=True)
    finally:
        worker.stop()
        for outcome, count in counts.most_common():
            print(f"{count:5} {outcome}")
        print(f"{time.monotonic() - start:.0f} s, and at most {worker.peak / 1e9:.2f} GB")
    return any(outcome not in GOOD for outcome in counts)


if __name__ == "__main__":
    sys.exit(work() if sys.argv[1:] == ["--worker"] else main())
