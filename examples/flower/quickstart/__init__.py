"""Handwritten digits at three nodes. Each line that mentions silomark is a change."""
