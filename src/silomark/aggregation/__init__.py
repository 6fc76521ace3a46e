"""How uploads are summed: one small interface, one implementation a mode."""
