"""The encoder, the predictor and its statistics as one ONNX graph: frames in, the robot's units out."""

import logging
import tempfile
import warnings
from pathlib import Path

import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import Tensor, nn

from baton_client.bundle import Manifest
from baton_ulap.features import encode_views
from baton_ulap.model import Ulap

# Nearly all the arithmetic. The rest turns exact states into actions, and stays in fp32.
_WORTH_QUANTISING = ("'encoder.", "'model.scene.layers.")


class OnRobot(nn.Module):
    def __init__(self, encoder: nn.Module, model: Ulap) -> None:
        super().__init__()
        self.encoder, self.model = encoder, model

    def forward(self, images: Tensor, state: Tensor, history: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        chunk, embedding = self.model(encode_views(self.encoder, images), state, history, task)
        return self.model.units.to_robot(chunk, state), embedding


def to_onnx(module: OnRobot, manifest: Manifest, *, int8: bool) -> tuple[bytes, bytes | None]:
    """The graph in standard operators and fp32, and if asked, again with int8 matrix products for CPUs."""
    sizes = list(manifest.cameras.values()) * (1 + manifest.previous_frames)
    example = (
        torch.zeros(1, len(sizes), *sizes[0], 3, dtype=torch.uint8),
        torch.zeros(1, manifest.state_dim),
        torch.zeros(1, manifest.steps, manifest.action_dim),
        torch.zeros(1, dtype=torch.long),
    )
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            module.cpu().eval(), example, output_names=["actions", "risk_embedding"], opset_version=18, verbose=False
        )
    assert program is not None
    proto, heavy = program.model_proto, []
    proto.ir_version = 8  # that of opset 18, which the older ONNX Runtime of a Jetson reads
    for node in proto.graph.node:
        scopes = next((entry.value for entry in node.metadata_props if entry.key.endswith("name_scopes")), "")
        if node.op_type == "MatMul" and any(scope in scopes for scope in _WORTH_QUANTISING):
            heavy.append(node.name)
        del node.metadata_props[:]  # stack traces, with the paths of the machine that exported it
    return bytes(proto.SerializeToString()), _quantise(proto, heavy) if int8 and heavy else None


def _quantise(proto: onnx.ModelProto, nodes: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        logging.disable(logging.WARNING)  # it advises a pre-processing step that the exporter has done
        try:
            # Weights of 7 bits cannot overflow on a processor without VNNI, so every robot gets the measured error.
            quantize_dynamic(
                proto, path, nodes_to_quantize=nodes, per_channel=True, reduce_range=True, weight_type=QuantType.QInt8
            )
        finally:
            logging.disable(logging.NOTSET)
        return path.read_bytes()
