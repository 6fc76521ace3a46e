"""The study file: its settings and how it is read."""
