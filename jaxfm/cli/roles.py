"""The options of `jaxfm fit` that give columns their roles."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click

from jaxfm.cli.options import Counts, SideFile
from jaxfm.io.names import find_columns, is_among


class Roles(NamedTuple):
    target: str | None
    weights: str | None
    categorical: list[str]
    tokens: list[str]
    token_separator: str | None
    ignore: list[str]
    noise_by: list[str]
    side: list[SideFile]
    history: list[tuple[str, str]]
    item: str | None
    group: str | None
    context: list[str]
    buckets: Counts
    min_count: Counts
    bins: Counts

    @property
    def ids(self) -> list[str]:
        return [] if self.categorical == ["none"] else self.categorical

    @property
    def of_any_table(self) -> list[str]:
        """The names that may belong to a side file as well as to the training file."""
        return [*self.ids, *self.tokens, *self.ignore]

    @property
    def implied_ids(self) -> dict[str, list[str]]:
        """The columns that each option makes ids, without being named in --categorical."""
        met = [other for _, other in self.history if other not in self.tokens]
        return {
            "side": _given(*(file.column for file in self.side)),
            "history": [column for column, _ in self.history] + met,
            "buckets": _given(*self.buckets),
            "min-count": _given(*self.min_count),
            "item": _given(self.item),
            "group": _given(self.group),
        }

    def as_spelled_in(self, path: Path, names: Sequence[str]) -> "Roles":
        """The roles of this file's own columns, under its own spelling of their names."""

        def find(name: str) -> str:
            return find_columns(path, [name], names)[0]

        def own(wanted: list[str]) -> list[str]:
            return find_columns(path, [name for name in wanted if is_among(names, name)], names)

        def counts(given: Counts) -> Counts:
            return {name and find(name): count for name, count in given.items()}

        target = self.target and find(self.target)
        return self._replace(
            target=target,
            weights=self.weights and find(self.weights),
            # The target may be named in --categorical, to keep labels such as 1 and 2+ as text.
            categorical=[name for name in own(self.ids) if name != target],
            tokens=own(self.tokens),
            ignore=own(self.ignore),
            noise_by=find_columns(path, self.noise_by, names),
            side=[SideFile(column and find(column), file) for column, file in self.side],
            history=[(find(column), find(other)) for column, other in self.history],
            item=self.item and find(self.item),
            group=self.group and find(self.group),
            context=find_columns(path, self.context, names),
            buckets=counts(self.buckets),
            min_count=counts(self.min_count),
            bins=counts(self.bins),
        )

    def check(self) -> None:
        """A column may be an id for several reasons, and may have no other two roles."""
        for role, names in ({"categorical": self.categorical} | self.implied_ids).items():
            refuse_two_roles(
                target=_given(self.target),
                weights=_given(self.weights),
                **{role: names},
                tokens=self.tokens,
                ignore=self.ignore,
                bins=_given(*self.bins),
            )


def refuse_two_roles(**names_by_role: list[str]) -> None:
    role_of: dict[str, str] = {}
    for role, names in names_by_role.items():
        for name in names:
            if role_of.setdefault(name, role) != role:
                raise click.UsageError(f"the column {name!r} is in both --{role_of[name]} and --{role}")


def _given(*names: str | None) -> list[str]:
    return [name for name in names if name]
