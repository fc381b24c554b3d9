"""The settings that the two samplers share."""

from dataclasses import dataclass

from jaxfm.checks import check_positive, check_whole
from jaxfm.solvers.base import Solver


@dataclass(frozen=True)
class Sampler(Solver):
    warmup: int
    draws: int
    chains: int = 1
    max_bytes: float = 2e9

    def __post_init__(self) -> None:
        check_whole(self, warmup=0, draws=1, chains=1)
        check_positive(self, "max_bytes")

    @property
    def steps(self) -> int:
        return self.warmup + self.draws

    def describe(self) -> str:
        return f"{type(self).__name__}(warmup={self.warmup}, draws={self.draws}, chains={self.chains})"

    def thinning(self, draw_bytes: int) -> int:
        """Keep one draw in this many. It is odd: an even step throws away the gain of overrelaxation."""
        room = max(int(self.max_bytes // (draw_bytes * self.chains)), 1)
        return min(-(-self.draws // room) | 1, self.draws)
