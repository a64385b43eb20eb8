"""A private query, beside the same teachers run one after another with their votes summed and noised."""

import copy
from collections.abc import Callable, Sequence

import onnx
import torch
import torch.nn.functional as F

from ...core.manifest import MANIFEST, Manifest
from ...oracle.hardware import Hardware
from ..distillation import Task, local_teachers
from .cells import Cell
from .models import MODELS
from .plain import Loop, Plain, Runtime
from .timing import Timed, least_seconds


def timed(cell: Cell, hardware: Hardware, runtime_device: torch.device) -> Timed:
    subject = MODELS[cell.model]
    net, data, (x, _) = subject.network(), subject.batch(100 + 4 * cell.passes, 0), subject.batch(cell.rows, 1)
    task = Task.of(data, data, public=100, labels=20)

    def voting(teachers: Sequence[Plain], device: torch.device) -> Callable[[], object]:
        @torch.no_grad()
        def vote() -> torch.Tensor:
            there = x.to(device)
            total = torch.stack([F.one_hot(teacher(there).argmax(1), task.classes) for teacher in teachers]).sum(0)
            return (total + torch.randn(total.shape, device=device)).cpu()

        return lambda: hardware.compute(vote)

    with local_teachers(task, teachers=cell.passes, architecture=net, epochs=1) as (model, made):
        manifest = made.config.parent / MANIFEST
        files = [manifest.parent / file.path for file in Manifest.read(manifest).teachers]
        loop = voting([Loop(copy.deepcopy(net).to(hardware.device)) for _ in files], hardware.device)
        runtime = voting([Runtime(onnx.load(file), (), runtime_device) for file in files], runtime_device)
        oracle, by_loop, by_runtime = least_seconds(lambda: model.teachers.query(x, mu=0.1), loop, runtime)
    return Timed(cell.name, cell.passes, oracle, by_loop, by_runtime)
