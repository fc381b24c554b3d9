"""Fitting, and the functions of a fitted model."""
