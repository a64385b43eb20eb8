"""The commands of a model's owner."""
