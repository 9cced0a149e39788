"""The part of a pass's time that goes on reading experts, for `--width auto`.

A row costs the experts that no other row of the pass has chosen. So the first drafts are dear and
later ones cheap, and a pass's time says little until its experts have been counted.
"""

from statistics import median

from truedraft_workers.protocol.cost_model import Curve, ExpertCounts

_MEMORY_BOUND_ROWS = 8
"""Up to here, added time is taken to be the reading of added experts."""
_MAX_SHARE = 0.9
"""The most of a plain step that its experts can take."""
_SHARED_RATE, _OWN_RATE = 0.05, 0.05
"""How fast a pass's count corrects all knots, and those next to its rows."""


class ExpertCosts:
    """The price of an expert, and how many distinct ones a pass is expected to use by its rows."""

    def __init__(self, verify: Curve, counts: ExpertCounts, far_rows: tuple[int, ...]) -> None:
        self._chosen, self._total = counts.active[0], counts.total
        prices = [
            (seconds - verify.seconds[0]) / (active - self._chosen)
            for rows, seconds, active in zip(
                verify.rows, verify.seconds, counts.active, strict=True
            )
            if rows <= _MEMORY_BOUND_ROWS and active > self._chosen
        ]
        most = _MAX_SHARE * min(verify.seconds) / self._chosen
        self.seconds_each = min(max(median(prices or [0.0]), 0.0), most)
        near = Curve(verify.rows, counts.active)
        self._set_active((*near.rows, *far_rows), [*counts.active, *map(near.at, far_rows)])

    def seconds(self, rows: int) -> float:
        return self.seconds_each * self._active.at(rows)

    def without_experts(self, verify: Curve) -> Curve:
        """The rest of the warm-up's times, which no pass can need less of than one row does."""
        rest = [
            each - self.seconds(rows)
            for rows, each in zip(verify.rows, verify.seconds, strict=True)
        ]
        return Curve(verify.rows, tuple(max(each, rest[0]) for each in rest))

    def with_experts(self, rest: Curve) -> Curve:
        knots = zip(rest.seconds, self._active.seconds, strict=True)
        return Curve(rest.rows, tuple(own + self.seconds_each * active for own, active in knots))

    def observe(self, rows: int, active: float) -> None:
        """Real text shares more experts than the warm-up's tokens, or fewer, at every width."""
        expected = self._active.at(rows) - self._chosen
        if expected <= 0:
            return
        error = min(max((active - self._chosen) / expected - 1, -1.0), 1.0)
        low, fraction = self._active.between(rows)
        nearness = {low: max(0.0, 1 - fraction), low + 1: min(1.0, fraction)}
        knots = []
        for knot, each in enumerate(self._active.seconds):
            rate = _SHARED_RATE + _OWN_RATE * nearness.get(knot, 0.0)
            knots.append(each + rate * error * (each - self._chosen))
        self._set_active(self._active.rows, knots)

    def _set_active(self, rows: tuple[int, ...], knots: list[float]) -> None:
        self._active = Curve.rising(
            rows, [min(max(each, self._chosen), self._total) for each in knots]
        )
