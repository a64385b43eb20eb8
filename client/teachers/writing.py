"""Teachers as ONNX files. Their architecture is exported once, from public weights, and each then brings its own."""

from typing import TYPE_CHECKING

import torch
from torch import nn

from ...core.export import to_onnx
from ...core.manifest import AUXILIARY, File, Folder, with_checksum
from ...core.storage import replacing
from ...protos.errors import BadModel
from ..local.networks import Tapped

if TYPE_CHECKING:
    import onnx_ir as ir


class Writer:
    """`x` is a batch for the trunk, if there is one, and `features` a batch for the head."""

    def __init__(
        self,
        folder: Folder,
        trunk: nn.Module | None,
        auxiliary: nn.Module,
        hint: str | None,
        x: torch.Tensor,
        features: torch.Tensor,
    ) -> None:
        import onnx
        import onnx_ir as ir

        self._folder, self._prefix = folder, "module." if hint else ""
        head = Tapped(auxiliary, hint) if hint else auxiliary
        self._head = _named(to_onnx(head, features), "features" if trunk else "x", ["logits", "hints"])
        self._whole, self.trunk = ir.serde.serialize_model(self._head), None
        if trunk:
            graph = _named(to_onnx(trunk, x), "x", ["features"])
            self.trunk = folder.add("trunk", graph, secret=False)
            inner = onnx.compose.add_prefix(ir.serde.serialize_model(graph), "trunk.", rename_inputs=False)
            self._whole = onnx.compose.merge_models(inner, self._whole, [(inner.graph.output[0].name, "features")])

    def teacher(self, number: int, head: nn.Module) -> File:
        import onnx_ir as ir

        initializers = self._head.graph.initializers
        for name, weight in head.state_dict().items():
            if (value := initializers.get(self._prefix + name)) is not None:
                value.const_value = ir.tensor(weight.numpy(force=True), name=value.name)
        return self._folder.add(str(number), self._head)

    def require_exported(self, head: nn.Module) -> None:
        """A weight that the exporter folded away would keep its public value, and the teachers would learn nothing."""
        for name, weight in head.named_parameters():
            if weight.requires_grad and self._prefix + name not in self._head.graph.initializers:
                raise BadModel(f"the architecture's weight {name} is not in its ONNX graph; use it, or freeze it")

    def auxiliary(self) -> None:
        """Trunk and head in one public file, for clients."""
        with replacing(self._folder.path / AUXILIARY) as partial:
            partial.write_bytes(with_checksum(self._whole.SerializeToString()))


def _named(model: "ir.Model", source: str, results: list[str]) -> "ir.Model":
    from onnx_ir.passes import common

    for value, name in zip([model.graph.inputs[0], *model.graph.outputs], [source, *results], strict=False):
        value.name = name
    common.NameFixPass()(model)
    return model
