"""An ImageNet ResNet-18 as a public trunk: zoracle teachers --trunk examples/resnet18_trunk.py:trunk ...

It needs `pip install huggingface_hub`.
"""

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torchvision.models import resnet18


class Trunk(nn.Module):
    """512 features of a colour image in 0..1, seen at `size` pixels a side."""

    def __init__(self, size):
        super().__init__()
        self.size, self.network = size, resnet18()
        self.network.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
        self.network.fc = nn.Identity()
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, x):
        return self.network(F.interpolate((x - self.mean) / self.std, (self.size, self.size), mode="bilinear"))


def trunk(size=64):
    return Trunk(size).eval().to(memory_format=torch.channels_last)
