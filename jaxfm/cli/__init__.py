"""The `jaxfm` command. It imports JAX and pyarrow only when a subcommand runs, so that help is instant."""

from jaxfm.cli.entry import main

__all__ = ["main"]
