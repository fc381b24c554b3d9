"""The `jaxfm` command."""
