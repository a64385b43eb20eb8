"""A checked query's way to an engine: it is planned, and then executed."""
