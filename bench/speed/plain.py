"""The two baselines: a model as anyone would run it, in the same process, with no server and nothing stacked."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Protocol

import onnx
import torch
from torch import nn

from ...core.runtime import callers_session
from ...oracle.difference import base
from ...oracle.difference.program import Node, Program
from ...oracle.loading.session import bind
from ..networks import ResNet

Restart = Callable[[str], torch.Tensor]


class Plain(Protocol):
    """`weights` are changed in place between passes."""

    @property
    def weights(self) -> Mapping[str, torch.Tensor]: ...

    def __call__(self, x: torch.Tensor) -> torch.Tensor: ...

    def restarting(self, x: torch.Tensor) -> tuple[torch.Tensor, Restart]:
        """The output, and a function that gives it again once the named weight has changed."""


class Loop:
    """The PyTorch module. A pass restarts from the cached input of the block that holds the probed weight."""

    def __init__(self, net: nn.Sequential | ResNet) -> None:
        self.weights, self._net = {name: weight.data for name, weight in net.named_parameters()}, net
        self._blocks: list[Callable[[torch.Tensor], torch.Tensor]]
        self._block_of: Callable[[str], int]
        if isinstance(net, ResNet):
            self._blocks = [functools.partial(net.block, number) for number in range(net.blocks)]
            self._block_of = net.block_of
        else:
            self._blocks, self._block_of = list(net), lambda name: int(name.split(".")[0])

    def __call__(self, x: torch.Tensor, first: int = 0) -> torch.Tensor:
        for block in self._blocks[first:]:
            x = block(x)
        return x

    def restarting(self, x: torch.Tensor) -> tuple[torch.Tensor, Restart]:
        inputs = [x]
        for block in self._blocks:
            inputs.append(block(inputs[-1]))
        return inputs[-1], lambda name: self(inputs[first := self._block_of(name)], first)


class Graph:
    """A file's graph in plain PyTorch, for a model that has no module. A pass restarts at the first node that moves.

    It shares its operators with the difference path, which checks them against ONNX Runtime, but none of the rules.
    """

    def __init__(self, program: Program, dtype: torch.dtype) -> None:
        constants = {
            n: x.to(dtype if x.is_floating_point() else x.dtype, copy=True) for n, x in program.constants.items()
        }
        self._program, self._dtype = dataclasses.replace(program, constants=constants), dtype
        self._done = base.last_uses(program, ())
        self.weights = {name: constants[name] for name in program.tunable}

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        program = self._program
        return base.run(program, {program.inputs[0]: x}, {}, self._done, dtype=self._dtype).values[program.output]

    def restarting(self, x: torch.Tensor | Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, Restart]:
        program = self._program
        inputs = {program.inputs[0]: x} if isinstance(x, torch.Tensor) else x
        first = base.run(program, inputs, {}, {}, dtype=self._dtype)

        @functools.cache
        def rest(name: str) -> tuple[Program, Mapping[Node, list[str]]]:
            nodes = tuple(program.moved_by([name], still_too=True))
            later = dataclasses.replace(program, nodes=nodes, constants=first.values, tunable=(name,))
            return later, base.last_uses(later, ())

        def again(name: str) -> torch.Tensor:
            later, done = rest(name)
            return base.run(later, inputs, {}, done, dtype=self._dtype).values[program.output]

        return first.values[program.output], again


class Runtime:
    """One session that takes turns with torch, and one run a pass. Only the `fed` weights can change."""

    def __init__(self, model: onnx.ModelProto, fed: Collection[str], device: torch.device) -> None:
        tensors, self._input = {tensor.name: tensor for tensor in model.graph.initializer}, model.graph.input[0].name
        self.weights = {name: torch.tensor(onnx.numpy_helper.to_array(tensors[name]), device=device) for name in fed}
        for name in fed:
            model.graph.input.append(
                onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, tensors[name].dims)
            )
        self._session, self._device = callers_session(model.SerializeToString(), device), device
        self._binding = self._session.io_binding()
        for name, weight in self.weights.items():
            bind(self._binding, name, weight)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        bind(self._binding, self._input, x := x.contiguous())
        self._binding.bind_output(self._session.get_outputs()[0].name)
        if x.is_cuda:
            torch.cuda.synchronize(self._device)
        self._session.run_with_iobinding(self._binding)
        return torch.from_numpy(self._binding.copy_outputs_to_cpu()[0]).to(self._device)

    def restarting(self, x: torch.Tensor) -> tuple[torch.Tensor, Restart]:
        return self(x), lambda _: self(x)
