"""The secret-shared modes, `masked` and `shares`, and the parts that they have in common."""
