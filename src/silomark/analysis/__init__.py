"""Joint statistics, as programs that every site runs on its own rows and on pooled sums."""
