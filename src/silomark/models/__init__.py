"""Model files, the flat weight layout and the built-in architectures."""
