"""The commands under `zoracle bench`."""
