"""What is known of a column's ids apart from their rows: attributes from a side table, and history.

Both are reduced to components z, which set each id's prior mean. The join is never expanded into the rows.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array, diags_array

from jaxfm.data.arrow import from_numpy
from jaxfm.data.basis import Basis, fit_basis, no_basis
from jaxfm.data.cells import decoded, read_ids
from jaxfm.data.columns import Id, Kind, Number
from jaxfm.data.kinds import Table
from jaxfm.data.rows import at_rows
from jaxfm.data.scaling import Weights
from jaxfm.data.table import column_names, is_table, listing, match_names, read_columns
from jaxfm.data.table_code import ColumnCode, LabelCode, NumberCode, fit_column, plain_design

Ids = Int[np.ndarray, " ids"]
MOST_LONE_NUMBERS = 16  # more than these are taken for an embedding, and share one weight
_CHUNK = 2**15


class Side(NamedTuple):
    """The components of one column's ids, whose features are numbered from `first`."""

    first: int
    components: Float[np.ndarray, "ids components"]
    groups: Int[np.ndarray, " components"]  # rising from 0


@dataclass(frozen=True, eq=False)
class Group:
    """Attributes that share a learned weight: a column of the side table, or one history.

    Attributes:
        late: the features of ids that had no training rows. `update` adds to them.
        trained: those of the other ids. They are not saved.
    """

    codes: tuple[ColumnCode, ...]
    is_history: bool
    basis: Basis
    late: csr_array
    trained: csr_array | None = None

    def components(self, features: csr_array) -> Float[np.ndarray, "ids components"]:
        return self.basis.apply(_unit_rows(features) if self.is_history else features)

    def describe(self) -> str:
        names = listing([code.name for code in self.codes], most=2)
        if self.is_history:
            return f"history of {names}"
        return f"{names}: {self.codes[0].describe() if len(self.codes) == 1 else 'numbers'}"


@dataclass(frozen=True, eq=False)
class SideCode:
    """The groups of the Id column at the position `column`.

    Attributes:
        typical, covariance: of the trained ids' components, each id weighted as in a newcomer's average.
        sample_size: the effective number of ids behind those.
        is_late: whether each id had no training rows.
    """

    column: int
    groups: tuple[Group, ...]
    typical: Float[np.ndarray, " components"]
    covariance: Float[np.ndarray, "components components"]
    sample_size: float
    is_late: Bool[np.ndarray, " ids"]
    has_attributes: Bool[np.ndarray, " ids"]

    @property
    def group_of(self) -> Int[np.ndarray, " components"]:
        return np.repeat(np.arange(len(self.groups)), [len(group.basis.centre) for group in self.groups])

    def known(self, ids: Ids) -> Bool[np.ndarray, "ids groups"]:
        """Which groups are known of some late ids. An empty history is unknown, not empty."""
        return np.column_stack([self._has(group, group.late, ids) for group in self.groups])

    def deviations(self, ids: Ids, known: Bool[np.ndarray, " groups"]) -> Float[np.ndarray, "ids known"]:
        """The known components of late ids, less the typical ones."""
        parts = [self.groups[at].components(self.groups[at].late[ids]) for at in np.flatnonzero(known)]
        return np.hstack([np.zeros((len(ids), 0), "f4"), *parts]) - self.typical[known[self.group_of]]

    def completion(
        self, known: Bool[np.ndarray, " groups"]
    ) -> tuple[Float[np.ndarray, "known components"], Float[np.ndarray, "components components"]]:
        """The regression of all deviations on the known ones, and the covariance that it leaves.

        History often explains what attributes would, so an id with attributes alone needs this to profit.
        """
        has = known[self.group_of]
        covariance = self.covariance.astype(np.float64)
        mapping = np.eye(len(has))[has]
        left = covariance * np.outer(~has, ~has)
        if has.any() and left.any():
            across = covariance[has][:, ~has]
            variance = covariance.diagonal()[has] + 1e-12
            group = np.unique(self.group_of[has], return_inverse=True)[1]
            # James and Stein's shrinkage: by chance alone, any component explains 1 / n of the others.
            explained = np.bincount(group, (across**2).sum(1) / variance) / np.bincount(group)
            trust = np.clip(1 - left.trace() / self.sample_size / (explained + 1e-30), 1e-3, 1 - 1e-3)[group]
            slopes = np.linalg.solve(covariance[has][:, has] + np.diag(variance * (1 / trust - 1)), across)
            mapping[:, ~has] = slopes
            left[np.ix_(~has, ~has)] -= across.T @ slopes
        return mapping.astype(np.float32), left.astype(np.float32)

    def components(self) -> Float[np.ndarray, "ids components"]:
        """z for every id. An unknown group is 0 for a trained id, and its expectation for a late one."""
        z = self._trained_components(np.arange(len(self.is_late)))
        late = np.flatnonzero(self.is_late)
        for known, members in by_pattern(self.known(late)):
            z[late[members]] = (
                self.typical + self.deviations(late[members], known) @ self.completion(known)[0]
            )
        return z

    def spread_out(self, positions: Ids, size: int) -> "SideCode":
        """The code of a longer vocabulary, in which the present ids are at `positions`."""
        is_late = np.ones(size, bool)
        has_attributes = np.zeros(size, bool)
        is_late[positions] = self.is_late
        has_attributes[positions] = self.has_attributes
        groups = tuple(
            replace(group, late=at_rows(group.late, positions, size), trained=None) for group in self.groups
        )
        return replace(self, groups=groups, is_late=is_late, has_attributes=has_attributes)

    def with_attributes(self, code: LabelCode, table: Table) -> tuple["SideCode", Ids]:
        """Give late ids the attributes in `table`. Also returns the ids for which they are news."""
        needed = [each.name for group in self.groups if not group.is_history for each in group.codes]
        if absent := [name for name in needed if str(name) not in map(str, table)]:
            raise ValueError(
                f"The side table of {code.name!r} has no column {listing(absent)}, which it had in the fit. "
                "Fill it with gaps if it is not known."
            )
        ids = _side_ids(code, table)
        rows = np.flatnonzero(self.is_late[ids])
        ids, rows = np.sort(ids[rows]), rows[np.argsort(ids[rows])]
        is_given = np.zeros(len(self.is_late), bool)
        is_given[ids] = True
        groups = list(self.groups)
        is_news = ~self.has_attributes[ids]
        for at, group in enumerate(groups):
            if not group.is_history:
                given = plain_design(group.codes, table)[rows]
                is_news |= np.diff((given != group.late[ids]).indptr) > 0
                late = _only(group.late, ~is_given) + at_rows(given, ids, len(is_given))
                groups[at] = replace(group, late=late)
        has_attributes = self.has_attributes | is_given
        return replace(self, groups=tuple(groups), has_attributes=has_attributes), ids[is_news]

    def with_history(self, code: LabelCode, X: Any) -> tuple["SideCode", Ids]:
        """Add new rows to the history of late ids. Also returns the ids for which they are news."""
        groups = list(self.groups)
        is_news = np.zeros(len(self.is_late), bool)
        for at, group in enumerate(groups):
            if group.is_history:
                late = group.late.maximum(_only(_pairs(code, group.codes, X), self.is_late))
                groups[at] = replace(group, late=late)
                is_news |= np.diff(late.indptr) > np.diff(group.late.indptr)
        return replace(self, groups=tuple(groups)), np.flatnonzero(is_news)

    def _has(self, group: Group, features: csr_array, ids: Ids) -> Bool[np.ndarray, " ids"]:
        return (
            features.indptr[ids + 1] > features.indptr[ids] if group.is_history else self.has_attributes[ids]
        )

    def _trained_components(self, ids: Ids) -> Float[np.ndarray, "ids components"]:
        z = np.zeros((len(ids), len(self.group_of)), "f4")
        ends = np.cumsum(np.bincount(self.group_of))
        for group, end in zip(self.groups, ends, strict=True):
            if group.trained is None:
                raise ValueError("A loaded or updated encoder lacks the attributes of its training ids.")
            rows = np.flatnonzero(self._has(group, group.trained, ids))
            for chunk in np.array_split(rows, len(rows) // _CHUNK + 1):
                z[chunk, end - len(group.basis.centre) : end] = group.components(group.trained[ids[chunk]])
        return z


def by_pattern(known: Bool[np.ndarray, "ids groups"]) -> list[tuple[Bool[np.ndarray, " groups"], Ids]]:
    """Each distinct row of `known`, and where it occurs."""
    found = []
    left = np.arange(len(known))
    while len(left):
        is_same = (known[left] == known[left[0]]).all(1)
        found.append((known[left[0]], left[is_same]))
        left = left[~is_same]
    return found


def read_side(side: Any, name: Hashable) -> dict[Hashable, pa.Array]:
    """A side table's columns, with its ids first, under `name`. Rows without an id describe nothing."""
    if not is_table(side):
        raise TypeError(f"The side table of {name!r} must be a table or a dict of columns.")
    names = column_names(side)
    if str(name) not in map(str, names):
        raise ValueError(
            f"The side table of {name!r} needs a column of that name to join on, but has {listing(names)}. "
            "Rename it, or if the ids are a pandas index, call reset_index()."
        )
    others = [other for other in names if str(other) != str(name)]
    if not others:
        raise ValueError(f"The side table of {name!r} has no columns besides its ids.")
    try:
        table = dict(zip([name, *others], read_columns(side, [name, *others]), strict=True))
        table[name] = read_ids(table[name], name)
    except ValueError as error:
        raise ValueError(f"The side table of {name!r} cannot be read. {error}") from error
    is_named = table[name].is_valid()
    return {key: cells.filter(is_named) for key, cells in table.items()} if table[name].null_count else table


def fit_side(
    codes: Sequence[ColumnCode],
    column: int,
    X: Table,
    kind: Id,
    side: Table,
    kinds: Mapping[Hashable, Kind],
    weights: Weights,
) -> SideCode:
    """Learn the bases from the ids that have rows in X. `side` is empty if there is only history."""
    code = codes[column]
    assert isinstance(code, LabelCode)
    counts = np.bincount(code.entries(X[code.name]).feature, weights, code.size)
    is_late = counts == 0
    has_attributes = np.zeros(code.size, bool)
    groups = []

    def add(members: tuple[ColumnCode, ...], features: csr_array, is_history: bool) -> None:
        trained = _only(features, ~is_late)
        rows = np.flatnonzero(np.diff(trained.indptr) if is_history else has_attributes & ~is_late)
        if not is_history and getattr(members[0], "all_distinct", False):
            basis = no_basis(features.shape[1])
        else:
            basis = fit_basis(_unit_rows(trained[rows]) if is_history else trained[rows])
        groups.append(Group(members, is_history, basis, _only(features, is_late), trained))

    if side:
        ids = _side_ids(code, side)
        has_attributes[ids] = True
        order = np.argsort(ids)
        if is_late[ids].all():
            raise ValueError(
                f"The side table of {code.name!r} has none of that column's ids: it has "
                f"{listing(side[code.name][:3].to_pylist()) or 'no rows'}, and X has "
                f"{listing(X[code.name].unique()[:3].to_pylist())}."
            )
        for members in _attribute_codes(side, kinds, np.flatnonzero(~is_late[ids])):
            add(members, at_rows(plain_design(members, side)[order], ids[order], code.size), False)
    for name in match_names(kind.history, list(X), f"which the history of {code.name!r} names"):
        other = codes[list(X).index(name)]
        if other is code or isinstance(other, NumberCode):
            raise ValueError(
                f"The history of {code.name!r} must name another Id or Tokens column, not {name!r}."
                + " If that holds ids, name it in categorical." * (other is not code)
            )
        add((other,), _pairs(code, (other,), X), True)
    nothing = np.zeros(0, "f4")
    return _with_moments(
        SideCode(column, tuple(groups), nothing, nothing, 1, is_late, has_attributes), counts
    )


def _with_moments(side: SideCode, counts: Float[np.ndarray, " ids"]) -> SideCode:
    share = np.sqrt(counts) / np.sqrt(counts).sum()
    size = len(side.group_of)
    typical = np.zeros(size)
    second = np.zeros((size, size))
    for ids in np.array_split(np.arange(len(share)), len(share) // _CHUNK + 1):
        root = np.sqrt(share[ids]).astype(np.float32)
        z = side._trained_components(ids) * root[:, None]
        typical += root @ z
        second += z.T @ z
    covariance = (second - np.outer(typical, typical)).astype("f4")
    return replace(side, typical=typical.astype("f4"), covariance=covariance, sample_size=1 / (share @ share))


def _attribute_codes(
    side: Table, kinds: Mapping[Hashable, Kind], trained: Int[np.ndarray, " rows"]
) -> list[tuple[ColumnCode, ...]]:
    codes = [
        fit_column(name, kind, decoded(side[name]).take(from_numpy(trained)), None)
        for name, kind in kinds.items()
    ]
    numbers = tuple(code for code in codes if isinstance(code.kind, Number))
    if len(numbers) <= MOST_LONE_NUMBERS:
        return [(code,) for code in codes]
    return [*((code,) for code in codes if not isinstance(code.kind, Number)), numbers]


def _side_ids(code: LabelCode, table: Table) -> Ids:
    name = code.name
    ids = code.labels.find(table[code.name])
    if (is_repeated := np.bincount(ids)[ids] > 1).any():
        raise ValueError(
            f"The side table of {name!r} has the id {table[name][is_repeated.argmax()].as_py()!r} more than "
            f"once. Give each id one row. A long table becomes Tokens by "
            f"table.groupby({name!r}).agg(list).reset_index() in pandas."
        )
    return ids


def _pairs(code: LabelCode, others: tuple[ColumnCode, ...], X: Any) -> csr_array:
    """1 where an id shares a row with a label of the other column."""
    pairs = csr_array(plain_design((code,), X).T @ abs(plain_design(others, X)))
    pairs.data[:] = 1
    return pairs


def _unit_rows(pairs: csr_array) -> csr_array:
    return diags_array(np.maximum(np.diff(pairs.indptr), 1).astype("f4") ** -0.5) @ pairs


def _only(matrix: csr_array, is_kept: Bool[np.ndarray, " rows"]) -> csr_array:
    """The matrix with its other rows emptied."""
    rows = np.flatnonzero(is_kept)
    return at_rows(matrix[rows], rows, len(is_kept))
