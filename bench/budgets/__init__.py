"""What a budget buys with each method: tasks, rivals, their tuning, and the report.

>>> results = Results.open("out")  # doctest: +SKIP
>>> benchmark(own_task(model, data, [100_000]), results, METHODS | {"mine": mine})  # doctest: +SKIP
>>> write_report(results)  # doctest: +SKIP
"""

from .harness import benchmark
from .report import write_report
from .results import Results
from .rivals import METHODS, Entry, Situation
from .studies import study
from .tasks import Task, own_task

__all__ = ["METHODS", "Entry", "Results", "Situation", "Task", "benchmark", "own_task", "study", "write_report"]
