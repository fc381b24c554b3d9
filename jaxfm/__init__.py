"""Factorization machines in JAX.

The names in `__init__.pyi` load on first use, because importing JAX takes a second that `jaxfm --help`
should not pay.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# `import *` must neither need an extra nor hide the modules `io` and `sklearn`.
__all__ = [name for name in _names if name not in ("bayes", "io", "plot", "sklearn")]
