"""`python -m jaxfm` is the `jaxfm` command."""

from jaxfm.cli.process import run

run()
