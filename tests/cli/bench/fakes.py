"""Servers whose timing is scripted, on a clock that only they advance."""

from truedraft_cli.bench.results import Counters, Run, Sample, Section


class FakeClock:
    def __init__(self):
        self.now = 100.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


class FakeEndpoint:
    """Takes 0.5 s to its first token, and then sends `chunk_tokens` every 40 ms, five times."""

    def __init__(self, name, clock, log, chunk_tokens=1):
        self.name, self.clock, self.log, self.chunk_tokens = name, clock, log, chunk_tokens
        self.rounds = 1000

    def ask(self, content, settings, elapsed):
        self.log.append((self.name, content, settings.max_tokens))
        times = []
        for seconds in [0.5] + [0.04] * 5:
            self.clock.sleep(seconds)
            times.append(elapsed())
        self.rounds += 5
        histogram = (0,) * (self.chunk_tokens - 1) + (5,)
        tokens = 1 + 5 * self.chunk_tokens
        return sample(times, tokens, text=content, accepted_histogram=histogram)

    def counters(self):
        rounds = self.rounds
        return Counters(rounds, 0.01 * rounds, 0.025 * rounds, 0.039 * rounds, (rounds,) * 4)


def sample(times=(1, 2), tokens=11, **fields):
    defaults = {
        "first_chunk_tokens": 1,
        "prompt_tokens": 20,
        "cached_tokens": 0,
        "text": "",
        "finish_reason": "stop",
    }
    return Sample(chunk_seconds=tuple(times), tokens=tokens, **{**defaults, **fields})


def section_of(expected=(None,), **samples):
    """A serial section, from each configuration's samples."""
    turns = [
        {
            name: Run(each.chunk_seconds[-1], (each,))
            for name, each in zip(samples, row, strict=True)
        }
        for row in zip(*samples.values(), strict=True)
    ]
    return Section("work", 1, None, expected, turns, complete=True)
