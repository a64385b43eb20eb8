"""The figures of private distillation, as one JSON line for each student. Every answer comes through a real server.

    python examples/measure_privacy.py JOB --train train.npz --test test.npz

The files hold uint8 images `x` and labels `y`. The job cifar needs `pip install huggingface_hub`.
"""

import argparse
import hashlib
import json
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from zoracle.bench.comparison import compared
from zoracle.bench.distillation import DELTA, Task, forced, fresh_student, local_teachers
from zoracle.client import Propagate, Rona
from zoracle.client.local.fitting import outputs
from zoracle.core.privacy import mu_of, suggested_teachers

K = {epsilon: suggested_teachers(mu_of(epsilon, DELTA)) for epsilon in (2, 8)}


def images(paths):
    x, y = (torch.from_numpy(np.concatenate([np.load(path)[name] for path in paths])) for name in "xy")
    return (x[:, None] if x.ndim == 3 else x.permute(0, 3, 1, 2)).float().contiguous() / 255, y.long()


def measure(setting, model, task, epsilon, seed, beside=None, **settings):
    if given.only and not any(word in setting for word in given.only):
        return
    began = time.process_time()
    done = fresh_student(model, task, epsilon, seed=seed, steps=given.steps, **settings)
    line = {"setting": setting, "seed": seed, "epsilon": done.epsilon, "teachers": model.teachers.about.teachers}
    line |= {"rows": done.rows, "accuracy": done.accuracy.overall, "cpu_seconds": round(time.process_time() - began)}
    if beside:
        with tempfile.TemporaryDirectory() as folder:
            done.save(student := Path(folder, "student.onnx"))
            # The teachers are slow, so each seed compares them on its own 2,000 test rows.
            rows = tuple(part.roll(2000 * seed, 0)[:2000] for part in task.test)
            line["comparison"] = asdict(compared(beside.config, student, rows))
    print(json.dumps(line | {"by_class": done.accuracy.by_class}), flush=True)


def labels(train, test, seed):
    """10,000 public images with 100 labels."""
    task = Task.of(train, test, given.public, 100, seed)
    for epsilon, teachers in K.items():
        with local_teachers(task, seed, teachers=teachers) as (model, _):
            measure(f"ensemble {epsilon}", model, task, epsilon, seed)
            if epsilon == 8:
                measure("no teacher", model, task, 0, seed)


def single(train, test, seed):
    """The same task with one teacher: trained as usual, and by DP-SGD."""
    task = Task.of(train, test, given.public, 100, seed)
    with local_teachers(task, seed, teachers=1) as (model, _):
        measure("one teacher 8", model, task, 8, seed, method=forced(1, 8, 10))
    with local_teachers(task, seed, dp_sgd_epsilon=2) as (model, _):
        measure("DP-SGD 2", model, task, 2, seed)


def methods(train, test, seed):
    """The same task at ε = 8, by RONA's schedule and with other choices than the default's."""
    task = Task.of(train, test, given.public, 100, seed)
    with local_teachers(task, seed, teachers=K[8]) as (model, made):
        for epsilon in (0, 8):
            measure(f"rona {epsilon}", model, task, epsilon, seed, method=Rona(), auxiliary=made.auxiliary)
        for selection in ("margin", "k-center", "random"):
            measure(selection, model, task, 8, seed, method=Propagate(selection=selection))
        measure("probabilities", model, task, 8, seed, method=Propagate(kind="probabilities"))


def unseen(train, test, seed):
    """No public image, with a label or without, is a 6 or a 9."""
    hidden = (train[1] == 6) | (train[1] == 9)
    task = Task.of([part[~hidden] for part in train], test, given.public, 100, seed)
    sensitive = tuple(torch.cat([ours, part[hidden]]) for ours, part in zip(task.sensitive, train, strict=True))
    task = replace(task, sensitive=sensitive)
    with local_teachers(task, seed, teachers=K[8]) as (model, _):
        for epsilon in (8, 0):
            measure(f"unseen {epsilon}", model, task, epsilon, seed)


class Remembered(nn.Module):
    """A frozen trunk whose features of the training rows are computed once, for all seeds. It exports as it is."""

    def __init__(self, trunk, x, cache):
        super().__init__()
        if not cache.exists():
            save_file({"features": outputs(trunk, x)}, cache)
        self.trunk, features, places = trunk, load_file(cache)["features"], {self.key(r): n for n, r in enumerate(x)}
        self.recall = lambda rows: features[[places[self.key(row)] for row in rows]].to(rows.device)

    @staticmethod
    def key(row):
        return hashlib.sha256(row.numpy(force=True).tobytes()).digest()

    def forward(self, x):
        return self.trunk(x) if torch.compiler.is_exporting() else self.recall(x)


def cifar(train, test, seed):
    """10,000 public images with 1,000 labels. Each teacher fine-tunes a hidden layer and a head on ResNet-18."""
    from resnet18_trunk import trunk

    task, shared = (
        Task.of(train, test, given.public, given.public // 10, seed),
        Remembered(trunk(64), train[0], given.cache),
    )
    with local_teachers(task, seed, teachers=250, trunk=shared, architecture="mlp") as (model, made):
        measure("no teacher", model, task, 0, seed)
        measure("ensemble 8", model, task, 8, seed, beside=made, method=Propagate(rows=4000))
        measure("hints 8", model, task, 8, seed, method=Propagate(rows=4000, hints=0.2), auxiliary=made.auxiliary)
        for epsilon in (0, 8):
            measure(
                f"client has the trunk {epsilon}", model, task, epsilon, seed, trunk=shared, method=Propagate(rows=4000)
            )


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (labels, single, methods, unseen, cifar)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--train", nargs="+", required=True)
    parser.add_argument("--test", nargs="+", help="without it, the last 5,000 training rows are scored, for tuning")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--cache", type=Path, default=Path("cifar-64.safetensors"), help="for ResNet-18's features")
    parser.add_argument("--public", type=int, default=10_000, help="the training rows that are public")
    parser.add_argument("--steps", type=int, help="of each student, for a quick trial")
    parser.add_argument("--only", nargs="+", help="train only the students whose setting has one of these words")
    given = parser.parse_args()
    x, y = images(given.train)
    train, test = ((x, y), images(given.test)) if given.test else ((x[:-5000], y[:-5000]), (x[-5000:], y[-5000:]))
    for seed in given.seeds:
        jobs[given.job](train, test, seed)
