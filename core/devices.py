"""Which device to compute on."""

import re

import torch

from ..protos.errors import BadModel

DEVICES = r"^(auto|cpu|cuda(:\d{1,2})?)$"


def chosen_device(asked: str) -> torch.device:
    """`asked` is auto, cpu, cuda or cuda:N. Only auto may settle for the CPU."""
    if not re.fullmatch(DEVICES, asked):
        raise BadModel(f"device is {asked!r}; use auto, cpu, cuda or cuda:N")
    if asked == "cpu" or (asked == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device("cuda", int(asked.partition(":")[2] or 0))
    if device.index >= torch.cuda.device_count():
        raise BadModel(f"device {asked} was asked for, but torch finds {torch.cuda.device_count()} GPUs; use auto")
    return device
