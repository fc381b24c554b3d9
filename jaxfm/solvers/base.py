"""What the workflow asks of a solver. docs/architecture.md shows how to add one."""

from typing import Any, ClassVar

from jaxfm.models import Model
from jaxfm.solvers.problem import Problem, Run
from jaxfm.tasks import Task


class Solver:
    """A frozen dataclass of settings. The workflow's one loop takes `steps` steps of its `Run`."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @classmethod
    def fits(cls, model: Model, task: Task) -> bool:
        raise NotImplementedError

    @property
    def steps(self) -> int:
        raise NotImplementedError

    def prepare(self, problem: Problem) -> Run:
        raise NotImplementedError

    def describe(self) -> str:
        return repr(self)

    def explain_divergence(self, step: int) -> str:
        return f"{type(self).__name__} overflowed float32 by step {step}."
