"""`python -m jaxfm` is the `jaxfm` command."""

import sys

from jaxfm.cli import main

sys.exit(main())
