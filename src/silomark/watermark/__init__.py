"""Owner keys, the two marking methods and verdicts. Imports no torch."""
