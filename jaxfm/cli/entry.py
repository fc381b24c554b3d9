"""Run a subcommand, and turn its errors and warnings into single lines."""

import ast
import contextlib
import os
import re
import shlex
import warnings
from collections.abc import Sequence
from pathlib import Path

import click

from jaxfm.cli.commands import command
from jaxfm.cli.options import join_names
from jaxfm.cli.output import say

INTERRUPTED = 130
FLAGS = {
    "header=False": "--no-header",
    "decimal=": "--decimal ",
    "encoding=": "--encoding ",
    "skip=": "--skip ",
    "task=Regression()": "--task regression",
    "task=Ordinal(labels=[...])": "--task ordinal --labels A,B,C",
    "Ordinal(labels=[...])": "--labels A,B,C",
    "solver=Gibbs() or NUTS()": "--solver gibbs or nuts",
    "noise_by takes": "--noise-by takes",
    "level must be a probability": "--interval must be a probability",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    use_compilation_cache()
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say("Warning", in_flags(str(message)))
        try:
            return command.main(arguments, prog_name="jaxfm", standalone_mode=False) or 0
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            return error.exit_code
        except click.ClickException as error:
            _say("Error", error.format_message())
            return error.exit_code
        except click.Abort:
            return INTERRUPTED
        except OSError as error:
            _say("Error", f"{error.filename}: {error.strerror}" if error.filename else str(error))
        except (ValueError, TypeError, MemoryError, FloatingPointError) as error:
            _say("Error", in_flags(str(error)) or "out of memory")
    return 1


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
    for argument, flag in FLAGS.items():
        message = message.replace(argument, flag)
    return re.sub(r"\b\w+\((rank|warmup|draws|chains|sweeps|epochs|l2|labels)=\)", r"--\1", message)


def use_compilation_cache() -> None:
    """Let later runs reuse compiled code. JAX reads these variables when it is first imported."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    # A read-only or absent home only makes the command slower.
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxfm")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # JAX runs what it finds there, so nobody else may write to it.
        if os.name != "posix" or (folder.stat().st_uid == os.getuid() and not folder.stat().st_mode & 0o077):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


def _say(kind: str, message: str) -> None:
    say(f"{kind}: {' '.join(map(str.strip, message.splitlines()))}", err=True)
