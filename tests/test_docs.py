"""The manual's code runs, its links lead somewhere, and its reference has the real signatures."""

import doctest
import gzip
import importlib
import io
import re
import shlex
import shutil
from pathlib import Path

import api_page
import numpy as np
import pandas as pd
import pytest

import jaxfm
from jaxfm.cli import main
from jaxfm.cli.commands import command

pytestmark = pytest.mark.ci
ROOT = Path(__file__).parent.parent
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in ROOT.glob("jaxfm/**/*.py")
    if ">>> " in path.read_text("utf-8")
)
# The others fit something, and so compile.
QUICK = {"docs/core.md", "docs/data.md", "docs/files.md", "docs/file-format.md", "docs/libfm.md"}
QUICK |= {"jaxfm.data.encoder", "jaxfm.io.formats"}


def blocks(language, text):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


def commands(text):
    """The lines that call the command. `.ci/run` runs the README's others."""
    lines = [line.strip() for line in text.replace("\\\n", " ").splitlines()]
    return [line for line in lines if re.match(r"(zcat \S+ \| )?jaxfm ", line)]


def cases(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Work in a folder with every file that the manual mentions."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    user, item = rng.integers(8, size=(2, 200))
    ratings = pd.DataFrame({"user": user, "item": item, "rating": 1 + (user + item) % 5})
    clicks = ratings[["user", "item"]].rename(columns={"item": "film"})
    log = ratings.assign(site=item, ad=user, price=rng.random(200), click=user % 2)
    tables = {
        ("train.csv", "test.csv", "new.csv", "seen.csv", "ratings.csv", "ratings.csv.gz"): ratings,
        ("clicks.csv",): clicks[:20],
        ("later.csv",): clicks[20:],
        ("log.csv.gz",): log,
        ("users.csv",): pd.DataFrame({"user": range(8), "job": list("abababab")}),
        ("showing.csv",): pd.DataFrame({"item": range(4)}),
        ("films.csv",): pd.DataFrame(
            {"item": range(8), "title": list("stuvwxyz"), "genres": ["a|b", "b"] * 4}
        ),
        ("survey.csv",): pd.DataFrame(
            {"age": user + 0.5, "answer": np.array(["no", "maybe", "yes"])[item % 3]}
        ),
    }
    for names, table in tables.items():
        for name in names:
            table.to_csv(name, index=False)
    ratings.assign(time=0).to_csv("u1.base", sep="\t", header=False, index=False)
    log.assign(ad=log.ad.map("x{}".format))[["click", "price", "ad"]].to_csv(
        "criteo.tsv", sep="\t", header=False, index=False
    )
    Path("movies.dat").write_text("1::Amélie (2001)::Comedy\n", "latin-1")
    libffm = "".join(f"{(u + i) % 2} 0:{u}:1 1:{8 + i}:1\n" for u, i in zip(user, item, strict=True))
    for name in "train.ffm", "valid.ffm":
        Path(name).write_text(libffm)
    for name in "train.libsvm", "test.libsvm", "train.libfm", "test.libfm":
        Path(name).write_text(re.sub(r" \d:", " ", libffm))
    Path("groups.meta").write_text("0\n" * 8 + "1\n" * 8)
    shutil.copy(ROOT / "tests/fixtures/libfm/als.model", ".")
    shutil.copy(ROOT / "tests/fixtures/gibbs-regression-matrix.safetensors", "model.safetensors")


@pytest.fixture
def run(files, monkeypatch):
    def run_line(line):
        words = shlex.split(line.removesuffix(" | head"), comments=True)
        if words[0] == "zcat":
            content = gzip.decompress(Path(words[1]).read_bytes())
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert main(words[words.index("jaxfm") + 1 :]) == 0, line

    return run_line


@pytest.mark.parametrize("page", cases(page for page, text in PAGES.items() if blocks("python", text)))
@pytest.mark.filterwarnings("default::FutureWarning", "default::DeprecationWarning")
def test_the_python_blocks_run_in_order(page, files):
    exec(blocks("python", PAGES[page]), {})


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if commands(blocks("sh", text))])
def test_the_commands_run_in_order(page, run):
    for line in commands(blocks("sh", PAGES[page])):
        run(line)


@pytest.mark.slow
def test_the_examples_of_help_run(run):
    run("jaxfm fit clicks.csv --task ranking --item film --categorical user --out ranking.safetensors")
    for each in command, *command.commands.values():
        lines = commands(each.help)
        assert lines
        for line in lines:
            if not line.startswith("jaxfm demo"):  # It is long, and docs/command.md runs it.
                run(line)


@pytest.mark.parametrize("module", cases(WITH_EXAMPLES))
def test_the_examples_of_docstrings_run(module, files):
    failed, tried = doctest.testmod(importlib.import_module(module), extraglobs={"jaxfm": jaxfm})
    assert tried and not failed


def test_the_reference_has_the_real_signatures():
    def calls(page):
        return re.findall(r"^\| `(.*?)` \|", page, re.MULTILINE)

    assert len(calls(PAGES["docs/api.md"])) > len(jaxfm.__all__)
    assert calls(PAGES["docs/api.md"]) == calls(api_page.render()), "Run python tests/api_page.py"


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"({page})" not in PAGES["README.md"]] == ["README.md"]


def test_links_lead_to_files_and_headings():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (ROOT / page).parent / file if file else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page}: {file}#{anchor}")
    assert broken == []
