"""Weights, masses, influence values, variances and intervals."""
