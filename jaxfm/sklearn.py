"""scikit-learn estimators. They translate their parameters into one call of `jaxfm.fit`."""

import pickle
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Shaped
from scipy.sparse import issparse

from jaxfm.data.columns import Number, column_tuple
from jaxfm.data.encoder import Columns
from jaxfm.data.table import column_names, is_table, n_rows, take_rows
from jaxfm.models import FM, Model
from jaxfm.solvers import Solver
from jaxfm.tasks import Binary, Regression
from jaxfm.tasks.target import read_target, refuse_one_label
from jaxfm.workflow.fit import fit
from jaxfm.workflow.fitted import Fitted, check_posterior
from jaxfm.workflow.inputs import read_weights
from jaxfm.workflow.predict import mean_and_sd, predict, probabilities
from jaxfm.workflow.settings import check_values, kinds_of, settle

try:
    import cloudpickle
    from sklearn import config_context
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.utils import Tags, check_array, check_random_state, column_or_1d
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        'jaxfm.sklearn needs scikit-learn 1.6 or later: in the jaxfm checkout, pip install ".[sklearn]".'
    ) from error

__all__ = ["FMClassifier", "FMRegressor"]

_SOLVERS = {name.lower(): kind for name, kind in kinds_of(Solver).items()}
_SOLVER_SETTINGS = "l2", "warmup", "draws", "sweeps", "epochs"
Weights = Float[np.ndarray, " rows"] | None


class _Estimator(BaseEstimator):
    def __init__(
        self,
        rank: int | None = None,
        *,
        model: Model | None = None,
        task: Regression | Binary | None = None,
        solver: str | Solver | None = None,
        l2: Any = None,
        warmup: int | None = None,
        draws: int | None = None,
        sweeps: int | None = None,
        epochs: int | None = None,
        categorical: Any = None,
        columns: Columns = None,
        fields: Any = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        """None leaves a setting as `model` or `solver` has it.

        Args:
            rank: the factors of each feature.
            model: `FM()`, the default, `FFM()`, `DeepFM()` or `XDeepFM()`.
            task: a `Regression(...)` for the regressor, or a `Binary(...)` for the classifier.
            solver: "gibbs", "nuts", "als", "sgd", or a value such as `Gibbs(chains=2)`.
            l2: the penalty of "als" or "sgd"; by default it is learned.
            warmup, draws: the steps that "gibbs" or "nuts" discards and keeps.
            sweeps, epochs: the passes of "als" and of "sgd".
            categorical, columns, fields: as for `jaxfm.fit`.
            random_state: a seed, a `RandomState`, or None for NumPy's global one.
        """
        self.rank = rank
        self.model = model
        self.task = task
        self.solver = solver
        self.l2 = l2
        self.warmup = warmup
        self.draws = draws
        self.sweeps = sweeps
        self.epochs = epochs
        self.categorical = categorical
        self.columns = columns
        self.fields = fields
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fitted_")

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if getattr(self.solver, "optimizer", None) is None:
            return state
        # An optax optimiser is a pair of closures, which pickle refuses.
        return state | {"solver": cloudpickle.dumps(self.solver)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(self.solver, bytes):
            self.solver = pickle.loads(self.solver)

    def _fit(
        self, X: Any, y: Shaped[np.ndarray, " rows"], weights: Weights, kind: type[Regression | Binary]
    ) -> Fitted:
        model = FM() if self.model is None else self.model
        task = kind() if self.task is None else self.task
        check_values(model, None, None, None, None)
        if not isinstance(task, kind):
            raise TypeError(f"task must be jaxfm.{kind.__name__}() for {type(self).__name__}, not {task!r}.")
        seed = self.random_state
        return fit(
            X,
            y,
            model=model if self.rank is None else replace(model, rank=self.rank),
            task=task,
            solver=self._solver(model, task),
            categorical=self.categorical,
            columns=self.columns,
            fields=self.fields,
            weights=weights,
            key=int(seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31 - 1)),
            progress=False,
        )

    def _solver(self, model: Model, task: Any) -> Solver:
        solver: Any = settle(model, task, None)[1] if self.solver is None else self.solver
        if isinstance(solver, str) and solver.lower() in _SOLVERS:
            solver = _SOLVERS[solver.lower()]()
        if not isinstance(solver, Solver):
            raise ValueError(
                f"solver must be one of {list(_SOLVERS)} or a value such as jaxfm.ALS(), not {solver!r}."
            )
        settings = {name: value for name in _SOLVER_SETTINGS if (value := getattr(self, name)) is not None}
        for name in settings:
            if not hasattr(solver, name):
                others = " or ".join(repr(text) for text, kind in _SOLVERS.items() if hasattr(kind, name))
                raise ValueError(
                    f"{name} does not apply to {type(solver).__name__}: it needs solver={others}."
                )
        return replace(solver, **settings)

    def _training_rows(
        self, X: Any, y: Any, weights: Any
    ) -> tuple[Any, Shaped[np.ndarray, " rows"], Weights]:
        X = self._rows(X, is_training=True)
        given = y
        y = column_or_1d(y, warn=True)
        # Unlike scikit-learn's errors, these name the row. NumPy turns a NaN in a list of text into "nan".
        read_target(given if isinstance(given, list) else y, n_rows(X))
        if weights is not None:
            if (weights := np.asarray(weights)).ndim > 1:
                raise ValueError(
                    f"sample_weight must have one value for each row, not shape {weights.shape}."
                )
            weights = read_weights(weights if weights.ndim else np.full(len(y), weights), len(y))
            if not weights.any():
                raise ValueError("sample_weight is zero in every row.")
        return X, y, weights

    def _rows(self, X: Any, is_training: bool = False) -> Any:
        """Tables stay as they are, since the encoder reads their types and matches their columns by name."""
        if not is_training:
            check_is_fitted(self)
        if is_table(X):
            if is_training:
                names = column_names(X)
                self.n_features_in_ = len(names)
                self.feature_names_in_ = np.array(names, object)
                if not all(isinstance(name, str) for name in names):
                    del self.feature_names_in_
            return X
        has_ids = column_tuple(self.categorical) or not isinstance(self.columns, Number | None)
        X = check_array(
            np.array(X, object) if has_ids and isinstance(X, list) else X,  # or large ids would be rounded
            accept_sparse=["csr", "csc", "coo"],
            dtype=None if has_ids else "numeric",
            ensure_all_finite=False,
            ensure_min_samples=int(is_training),
            estimator=self,
        )
        # A libsvm file is only as wide as its last feature, so a sparse matrix may have any width.
        if is_training or not (issparse(X) or hasattr(self, "feature_names_in_")):
            validate_data(self, X, reset=is_training, skip_check_array=True)
        return X


class FMRegressor(RegressorMixin, _Estimator):
    """A factorization machine for a real-valued target; by default Bayesian.

    Attributes:
        fitted_: the `jaxfm.Fitted`, for `interval`, `recommend`, `save` and the rest.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to a table, an array or a sparse matrix. A weight counts as that many copies of a row."""
        self.fitted_ = self._fit(*self._training_rows(X, y, sample_weight), Regression)
        return self

    def predict(
        self, X: Any, return_std: bool = False
    ) -> Float[np.ndarray, " rows"] | tuple[Float[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
        """The mean of each row, and with `return_std` the standard deviation of a new observation."""
        X = self._rows(X)
        if not return_std:
            return predict(self.fitted_, X)
        check_posterior(self.fitted_, "return_std")
        return mean_and_sd(self.fitted_, X)


class FMClassifier(ClassifierMixin, _Estimator):
    """A factorization machine for two classes, or one for each of more against the rest.

    Attributes:
        classes_: the labels in sort order, less any whose rows all have weight 0.
        fitted_: the `jaxfm.Fitted`; with more than two classes, a tuple of one for each.
    """

    fitted_: Fitted | tuple[Fitted, ...]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to a table, an array or a sparse matrix. A weight counts as that many copies of a row."""
        X, y, weights = self._training_rows(X, y, sample_weight)
        check_classification_targets(y)
        if weights is not None and not weights.all():
            counted = np.flatnonzero(weights)
            X = take_rows(X, counted)
            y = y[counted]
            weights = weights[counted]
        classes = np.unique(y)
        refuse_one_label(tuple(classes.tolist()), "A classifier needs more than one class.")
        if len(classes) == 2:
            self.fitted_ = self._fit(X, y, weights, Binary)
        else:
            with config_context(enable_metadata_routing=True):  # the only way in for the weights
                each = OneVsRestClassifier(clone(self).set_fit_request(sample_weight=True))
                self.fitted_ = tuple(one.fitted_ for one in each.fit(X, y, sample_weight=weights).estimators_)
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> Float[np.ndarray, "rows classes"]:
        """The probability of each of `classes_`."""
        X = self._rows(X)
        if isinstance(self.fitted_, Fitted):
            return probabilities(self.fitted_, X)
        # Every class may underflow to 0 in a row that is far from all training rows.
        chances = np.column_stack([predict(one, X) for one in self.fitted_]) + np.finfo(float).tiny
        return chances / chances.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> Shaped[np.ndarray, " rows"]:
        """The likeliest class of each row."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]
