"""Data hidden in a model: the channels, and how to find, destroy and limit it."""
