"""The commands of an oracle's callers."""
