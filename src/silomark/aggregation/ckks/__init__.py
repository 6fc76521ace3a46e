"""CKKS on Microsoft SEAL. Only `secret` can decrypt."""
