"""One function for each thing a user does. The command line only calls these."""
