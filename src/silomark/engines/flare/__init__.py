"""Carries bytes between machines on NVIDIA FLARE.

Coordinator and sites stay in silomark's own processes, so FLARE's never hold a key or a row.
Each site has a job of its own, which only relays: when one fails, no other site is disturbed,
and a new job brings that site back.
"""
