"""Run a subcommand, and turn its errors and warnings into single lines."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import click

from jaxfm.cli.commands import command
from jaxfm.cli.flags import in_flags
from jaxfm.cli.output import Farewell, say

INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None, farewell: Farewell | None = None) -> int:
    """Run the command and return its exit status."""
    farewell = farewell or Farewell()
    use_compilation_cache()
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say("Warning", in_flags(str(message)))
        try:
            return command.main(arguments, prog_name="jaxfm", standalone_mode=False, obj=farewell) or 0
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            return error.exit_code
        except click.ClickException as error:
            _say("Error", error.format_message())
            return error.exit_code
        except click.Abort:
            say(farewell.line, err=True)
            return INTERRUPTED
        except OSError as error:
            _say("Error", f"{error.filename}: {error.strerror}" if error.filename else str(error))
        except (ValueError, TypeError, MemoryError, FloatingPointError) as error:
            _say("Error", in_flags(str(error)) or "out of memory")
    return 1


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
