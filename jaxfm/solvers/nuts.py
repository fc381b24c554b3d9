"""NumPyro's No-U-Turn sampler on the Bayesian FM."""

import warnings
from dataclasses import dataclass

import numpy as np

from jaxfm.models import FFM, FM, Model
from jaxfm.solvers.problem import Problem, Run, Trace
from jaxfm.solvers.sampler import Sampler
from jaxfm.tasks import Binary, Ordinal, Regression, Task


@dataclass(frozen=True)
class NUTS(Sampler):
    """Hamiltonian Monte Carlo on `jaxfm.bayes.model`. It suits a few thousand rows; `Gibbs` is far faster.

    Attributes:
        warmup: iterations that adapt the step size and mass matrix.
        draws: iterations to keep, in each chain.
        chains: independent chains. They advance in step, and a mesh runs them side by side.
        max_bytes: the memory for kept draws. More than fit are thinned.
        target_accept: the acceptance rate that sets the step size.
    """

    warmup: int = 300
    draws: int = 300
    target_accept: float = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.target_accept < 1:
            raise ValueError(f"NUTS(target_accept=) must be between 0 and 1, not {self.target_accept!r}.")

    @classmethod
    def fits(cls, model: Model, task: Task) -> bool:
        return isinstance(model, FM | FFM) and type(task) in (Regression, Binary, Ordinal)

    def prepare(self, problem: Problem) -> Run:
        # NumPyro takes half a second to import, which other solvers need not pay.
        from jaxfm.solvers.hamiltonian import prepare

        return prepare(problem, self.warmup, self.target_accept)._replace(review=_review)


def _review(trace: Trace, kept: range) -> Trace:
    """The figures of the kept draws alone, as ArviZ takes them."""
    trace = {name: values[np.isin(trace["step"], kept)] for name, values in trace.items()}
    trace |= {"diverging": trace["diverging"] > 0, "num_steps": trace["num_steps"].astype(np.int32)}
    if diverged := int(trace["diverging"].sum()):
        warnings.warn(
            f"NUTS diverged in {diverged} of {len(trace['diverging'])} draws, which may bias them. "
            "Raise NUTS(target_accept=), or use Gibbs.",
            stacklevel=6,
        )
    return trace
