"""Benchmarks, and the networks and data that they and the demos use."""
