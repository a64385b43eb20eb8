"""Private models. `mechanism.py` clips and noises, `ensemble.py` runs the teachers, and `service.py` charges."""
