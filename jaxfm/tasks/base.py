"""What the solvers and the workflow ask of a task. docs/architecture.md shows how to add one."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from jaxtyping import Array, Float

from jaxfm.tasks.belief import Belief
from jaxfm.tasks.target import Target


class Task(ABC):
    """A frozen dataclass of settings."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    noise_by: Any = ()

    def learn_target(self, y: pa.Array, weight: Float[np.ndarray, " rows"], centre: bool) -> Target:
        """The labels or units of a training target. `centre` is whether the model has a bias."""
        return self.fixed_target()

    def fixed_target(self) -> Target:
        """Those of parameters that come without a training target."""
        return Target()

    @abstractmethod
    def encode(self, y: pa.Array, target: Target) -> Float[np.ndarray, " rows"]:
        """The checked target, as the solvers take it."""

    @abstractmethod
    def mean(self, belief: Belief) -> Float[Array, "draws rows"]:
        """E[y], which rises with the score."""

    def first_intercept(self, counts: Float[np.ndarray, " labels"]) -> np.ndarray:
        return np.zeros((), np.float32)

    def plain(self) -> "Task":
        """The task without the settings that compiled code need not tell apart."""
        return self


class Pointwise(Task):
    """A task in which each row has a likelihood of its own."""

    @abstractmethod
    def log_likelihood(self, belief: Belief, y: Float[Array, " rows"]) -> Float[Array, "draws rows"]: ...

    def deviance(
        self, intercept: Float[Array, "..."], score: Float[Array, " rows"], y: Float[Array, " rows"]
    ) -> Float[Array, " rows"]:
        """The loss that point solvers minimise. `score` lacks the bias."""
        none, one = np.float32(0), np.float32(1)
        return -2 * self.log_likelihood(Belief._make(((intercept + score)[None], none, one, None, ())), y)[0]
