"""Counts how one request's drafts fared."""

from truedraft_cluster.messages import SpecStats


class Acceptance:
    def __init__(self) -> None:
        self._proposed = 0
        self._passes_by_accepted: list[int] = []

    def add_pass(self, proposed: int, accepted: int) -> None:
        self._proposed += proposed
        self._passes_by_accepted += [0] * (accepted + 1 - len(self._passes_by_accepted))
        self._passes_by_accepted[accepted] += 1

    def stats(self, completion_tokens: int) -> SpecStats:
        passes = sum(self._passes_by_accepted)
        accepted = sum(drafts * count for drafts, count in enumerate(self._passes_by_accepted))
        return SpecStats(
            verify_ct=passes,
            num_correct_drafts=accepted,
            num_proposed_drafts=self._proposed,
            accept_rate=accepted / self._proposed if self._proposed else 0.0,
            accept_length=completion_tokens / passes if passes else 0.0,
            correct_drafts_histogram=tuple(self._passes_by_accepted),
        )
