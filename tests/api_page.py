"""docs/api.md, from the signatures and docstrings. `python tests/api_page.py` writes it."""

import inspect
from pathlib import Path

import jaxfm

PAGE = Path(__file__).parent.parent / "docs/api.md"
INTRODUCTION = """# API reference

Every public name. `help(jaxfm.fit)` and the like describe the arguments, and each heading leads to the
page on its topic. `python tests/api_page.py` writes this page from the code.
"""
# A name belongs to the first heading whose modules define it.
HEADINGS = {
    "[Fitting](fitting.md)": ("workflow.fit", "workflow.fitted", "solvers", "tasks"),
    "[The pure core](core.md)": ("models.core", "models.polynomial", "workflow.outside", "data.rows"),
    "[Models](models.md)": ("models",),
    "[Data](data.md)": ("data",),
    "[Using a fit](serving.md)": ("workflow",),
}
MADE_BY_THE_LIBRARY = {"ColumnFields", "Encoder", "Fitted", "Stream"}
SUBMODULES = {"bayes": "bayes.md", "io": "files.md", "plot": "diagnostics.md", "sklearn": "sklearn.md"}


def call(name, value):
    """The signature without its types, which would treble its length."""
    if name in MADE_BY_THE_LIBRARY:
        return f"`{name}`"
    parameters = [
        each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()
    ]
    return f"`{name}{inspect.Signature(parameters)}`".replace(repr(jaxfm.Prior()), "Prior()")


def summary(value):
    """The whole sentences of the docstring's first line."""
    line = inspect.getdoc(value).split("\n")[0].replace("|", r"\|")
    return line[: line.rfind(".") + 1]


def table(heading, values):
    lines = [f"## {heading}", "", "| | |", "|---|---|"]
    for name, value in sorted(values.items(), key=lambda item: (item[0][0].isupper(), item[0])):
        lines.append(f"| {call(name, value)} | {summary(value)} |")
    return "\n".join(lines) + "\n"


def render():
    left = {name: getattr(jaxfm, name) for name in jaxfm.__all__}
    sections = [INTRODUCTION]
    for heading, modules in HEADINGS.items():
        homes = tuple(f"jaxfm.{module}." for module in modules)
        names = [name for name, value in left.items() if f"{value.__module__}.".startswith(homes)]
        sections.append(table(heading, {name: left.pop(name) for name in names}))
    assert not left, f"{list(left)} are under no heading"
    for name, page in SUBMODULES.items():
        module = getattr(jaxfm, name)
        sections.append(
            table(f"[jaxfm.{name}]({page})", {each: getattr(module, each) for each in module.__all__})
        )
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
