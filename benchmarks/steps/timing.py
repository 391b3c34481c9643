"""Several step functions, timed in turns so that they meet the same machine."""

import statistics
import time

ROUNDS, SECONDS, LEAST_STEPS = 11, 0.2, 2
PAUSE = 0.1  # for the spinning threads of the last library to fall asleep


def interleaved(steps, batches):
    """For each round, the median seconds of each step function."""
    return [{name: _median_step(step, batches) for name, step in steps.items()} for _ in range(ROUNDS)]


def milliseconds(rounds, name):
    return 1e3 * statistics.median(times[name] for times in rounds)


def ratio(rounds, above, below):
    """The median over the rounds, and their range."""
    ratios = [times[above] / times[below] for times in rounds]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def _median_step(step, batches):
    time.sleep(PAUSE)
    times, end = [], time.perf_counter() + SECONDS
    while len(times) < LEAST_STEPS or time.perf_counter() < end:
        feeds, start = batches[len(times) % len(batches)], time.perf_counter()
        step(feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times)
