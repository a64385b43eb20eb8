"""The owner's side of private distillation: training teachers on sensitive data."""

from .subjects import shard_of
from .training import TrainedTeachers, train_teachers

__all__ = ["TrainedTeachers", "shard_of", "train_teachers"]
