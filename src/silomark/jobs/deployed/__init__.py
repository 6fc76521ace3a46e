"""A study across machines: what the coordinator and each site do, and the files between them."""
