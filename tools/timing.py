"""What the benchmarks share: timing peers side by side, and printing their ratio."""

import time
import timeit
from collections.abc import Callable, Mapping
from typing import Any

Case = str | Callable[[], object]


def race(
    cases: Mapping[str, Case], namespace: dict[str, Any] | None = None, rounds: int = 25
) -> dict[str, float]:
    """Seconds per call of each case: a callable, or a statement that runs in `namespace`.

    The cases take turns and each keeps its best round, so a busy moment cannot favour one of them.
    """
    timers = {name: timeit.Timer(case, globals=namespace) for name, case in cases.items()}
    calls = {name: _calls_per_round(timer) for name, timer in timers.items()}
    best = dict.fromkeys(cases, float("inf"))
    for _ in range(rounds):
        for name, timer in timers.items():
            best[name] = min(best[name], timer.timeit(calls[name]) / calls[name])
    return best


def _calls_per_round(timer: timeit.Timer, seconds: float = 0.003) -> int:
    timer.timeit(1)  # fills caches
    calls, start = 0, time.process_time()
    while time.process_time() - start < seconds:
        timer.timeit(calls + 1)
        calls += calls + 1
    return calls


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if abs(seconds) >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def report(what: str, ours: float, peer_name: str, peer: float) -> None:
    """Prints one row of a Markdown table: both times and their ratio."""
    ratio = f"{ours / peer:.2f}x the time" if 2 * ours > peer else f"{peer / ours:.1f}x faster"
    print(f"| {what} | {duration(ours)} | {peer_name} | {duration(peer)} | {ratio} |", flush=True)


def heading() -> None:
    print("| Case | Ours | Peer | Peer's time | Ratio |\n|---|---|---|---|---|")
