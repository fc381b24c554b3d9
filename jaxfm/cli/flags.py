"""The library's messages, in the command's terms."""

import ast
import re
import shlex

from jaxfm.cli.options import join_names
from jaxfm.cli.settings import MODEL_SETTINGS, SOLVER_SETTINGS, flag

FLAGS = {
    "header=False": "--no-header",
    "decimal=": "--decimal ",
    "encoding=": "--encoding ",
    "skip=": "--skip ",
    "Drop those rows or fill them in.": "Fill in such rows, or pass --drop-unlabelled.",
    "so leave it out of X": "so name it in --ignore",
    "stream=True": "--stream",
    "the learning rate of SGD(optimizer=)": "--learning-rate",
    "buckets merges ids, so it cannot go with side, history or min_count": (
        "--buckets merges ids, so it cannot go with --side, --history or --min-count"
    ),
    "task=Regression()": "--task regression",
    "task=Ordinal(labels=[...])": "--task ordinal --labels A,B,C",
    "Ordinal(labels=[...])": "--labels A,B,C",
    "solver=Gibbs() or NUTS()": "--solver gibbs or nuts",
    "noise_by takes": "--noise-by takes",
    ", and X has ": ", and the training file has ",
    "another Id or Tokens column": "another column of ids or tokens",
    "name it in categorical": "name it in --categorical",
    "Pass item= to": "Pass --item to",
    "item takes id": "--item takes id",
    "Thompson sampling needs": "Thompson sampling (--seed) needs",
    "exclude has the": "--exclude has the",
    "Both queries and candidates": "Both the queries and --candidates",
    "candidates has a": "--candidates has a",
    "Ranking takes no Id(history=)": "--task ranking takes no --history",
    "Under Ranking(item=), y is": "With --item, --target is",
    "Ranking needs numbers for y": "--task ranking needs numbers in --target",
    "Ranking(group=)": "--group",
    "Ranking(loss=)": "--loss",
    ", as jaxfm.io.read returns it, or jaxfm.io.Labelled(X, y, qid=groups)": " on every line",
    "level must be a probability": "--interval must be a probability",
}


def in_flags(message: str) -> str:
    """Rewrite the Python arguments that a library message suggests as the command's flags."""

    def flag_for_names(match: re.Match[str]) -> str:
        names = shlex.quote(join_names(ast.literal_eval(match["names"])) or "none")
        if match["argument"] == "pass text":
            return f"add {names} to --categorical when fitting"
        return f"--categorical {names}"

    name = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    names = rf"\[(?:{name}(?:, {name})*)?\]"
    message = re.sub(rf"\b(?P<argument>categorical|pass text)=(?P<names>{names})", flag_for_names, message)
    message = re.sub(
        "A long table becomes Tokens .*",
        "Put several values in one cell, and name that column in --tokens.",
        message,
    )
    message = re.sub(
        r"fit Ranking\(.*\) with \w+\.", "fit this ranking, with its --loss and --rank.", message
    )
    for argument, option in FLAGS.items():
        message = message.replace(argument, option)
    settings = "|".join([*MODEL_SETTINGS, *SOLVER_SETTINGS, "labels"])
    return re.sub(rf"\b\w+\(({settings})=\)", lambda match: flag(match[1]), message)
