"""Factorization machines in JAX."""
