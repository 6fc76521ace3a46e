"""Attacks on a model's privacy, and what their results mean for a release."""
