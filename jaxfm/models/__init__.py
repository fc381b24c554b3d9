"""Models: their settings, parameters and scores. Pure JAX, no I/O."""
