"""Differential privacy: noise, accounting, the ledger, and private training."""
