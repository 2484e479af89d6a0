"""A PyTorch copy of a pack's embedder, with a trainable low-rank update (LoRA) on each pointwise convolution."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch.nn import functional

from edgeface.common.arrays import Array, Image
from edgeface.common.errors import EdgefaceError
from edgeface.inference.onnx_model import create_embedder_model
from edgeface.inference.packs import Pack
from edgeface.inference.tuning import read_graph
from edgeface.inference.weights import fetch_tuning, fetch_weights

Tensor = Any  # PyTorch is optional, so its types are not checked.


class _FrozenConvolution(torch.autograd.Function):  # type: ignore[misc]
    """A convolution with frozen weights. Its gradient is computed as a forward convolution, which is much faster."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor, stride: int, padding: int, groups: int
    ) -> Tensor:
        context.saved_inputs = weight, stride, padding, groups, x.shape
        return functional.conv2d(x, weight, bias, stride, padding, 1, groups)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        weight, stride, padding, groups, input_shape = context.saved_inputs
        if stride > 1:
            dilated_gradient = torch.empty(
                input_shape[0], len(weight), *input_shape[2:], dtype=weight.dtype, memory_format=torch.channels_last
            )
            dilated_gradient.zero_()[..., ::stride, ::stride] = gradient
            gradient = dilated_gradient
        flipped_weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
        return functional.conv2d(gradient, flipped_weight, None, 1, weight.shape[-1] - 1 - padding, 1, groups), *[
            None
        ] * 5


class _FrozenPRelu(torch.autograd.Function):  # type: ignore[misc]
    """A PReLU with frozen slopes, whose backward pass is faster than PyTorch's."""

    @staticmethod
    def forward(context: Any, x: Tensor, slope: Tensor) -> Tensor:
        context.saved_inputs = x, slope
        return functional.prelu(x, slope.flatten())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        x, slope = context.saved_inputs
        return torch.ops.aten.threshold_backward(gradient, x, 0).lerp_(gradient, slope), None


class _LowRankLinear(torch.autograd.Function):  # type: ignore[misc]
    """A linear layer with weights `weight + up @ down`. The full weight gradient is formed only for small layers."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, up: Tensor, down: Tensor, bias: Tensor) -> Tensor:
        context.saved_inputs = (
            x,
            (merged_weight := torch.addmm(weight, up, down).to(x.dtype)),
            up.to(x.dtype),
            down.to(x.dtype),
        )
        return functional.linear(x, merged_weight, bias.to(x.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        x, merged_weight, up, down = context.saved_inputs
        if merged_weight.numel() > 2 * (up.numel() + down.numel()):
            factor_gradients = gradient.T @ (x @ down.T), (gradient @ up).T @ x
        else:
            weight_gradient = gradient.T @ x
            factor_gradients = weight_gradient @ down.T, up.T @ weight_gradient
        input_gradient = gradient @ merged_weight if context.needs_input_grad[0] else None
        return (
            input_gradient,
            None,
            *(factor_gradient.float() for factor_gradient in factor_gradients),
            gradient.sum(0).float(),
        )


class _TrainablePointwiseConvolution:
    """A 1 x 1 convolution with a trainable low-rank update. `gain` is the scale of its folded batch normalisation."""

    def __init__(self, weight: Tensor, bias: Tensor, gain: Tensor, rank: int) -> None:
        self._weight = weight.flatten(1)
        self._bias = bias
        self._gain = gain
        self._is_whitening_fitted = False
        out_channels, in_channels = self._weight.shape
        self.parameters = [
            torch.zeros(out_channels, rank),
            torch.randn(rank, in_channels) / in_channels**0.5,
            torch.zeros(out_channels),
        ]
        for parameter in self.parameters:
            parameter.requires_grad_()

    def __call__(self, x: Tensor) -> Tensor:
        channels_last = x.permute(0, 2, 3, 1)
        rows = channels_last.flatten(0, 2)
        if not self._is_whitening_fitted:
            self._fit_whitening(rows.float())
        up, down, bias_delta = self._compute_update()
        output_rows = _LowRankLinear.apply(rows, self._weight, up, down, self._bias + bias_delta)
        return output_rows.unflatten(0, channels_last.shape[:3]).permute(0, 3, 1, 2)

    def export_factors(self) -> tuple[Array, Array, Array]:
        """Return the (up, down, bias) update to the ONNX graph's weights, which precede any batch normalisation."""
        up, down, bias = (tensor.detach() for tensor in self._compute_update())
        inverse_gain = torch.where(self._gain.abs() > 1e-6, 1 / self._gain, 0)
        up = up * inverse_gain[:, None]
        # Balancing the magnitudes keeps both factors within the range of float16.
        balance = (up.abs().max() / down.abs().max()).sqrt().clamp(min=1e-4)
        return (up / balance).half().numpy(), (down * balance).half().numpy(), (bias * inverse_gain).numpy()

    def _fit_whitening(self, rows: Tensor) -> None:
        """Fit the whitening of the update's input, so that one learning rate suits every layer."""
        self._input_mean = rows.mean(0)
        self._output_std = (rows @ self._weight.T).std(0)
        self._is_whitening_fitted = True
        eigenvalues, eigenvectors = torch.linalg.eigh(rows.T.cov())
        self._whitening = eigenvectors * (eigenvalues + 0.1 * eigenvalues.mean()).rsqrt() @ eigenvectors.T

    def _compute_update(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the two low-rank factors of the weight update, and the bias update."""
        up, down, offset = self.parameters
        up, down = self._output_std[:, None] * up, down @ self._whitening
        return up, down, self._output_std * offset - up @ (down @ self._input_mean)


class TunableEmbedder:
    """A trainable copy of a pack's embedder, including any existing tuning.

    `crops` are representative inputs, from which each layer's input whitening is fitted.
    """

    def __init__(self, pack: Pack, rank: int, crops: Sequence[Image]) -> None:
        self._spec, self._base_tuning_path, self._rank = pack.manifest.embedder, fetch_tuning(pack), rank
        # Without AVX-512 BF16 instructions, bfloat16 is many times slower than float32.
        self._dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
        graph = read_graph(
            create_embedder_model(fetch_weights(pack, self._spec), self._spec, self._base_tuning_path)
        ).graph
        self._input_name, self._output_name = graph.input[0].name, graph.output[0].name
        self._constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self._operations: list[tuple[Callable[..., Tensor], list[str], str]] = []
        self._trainable_layers: dict[str, _TrainablePointwiseConvolution] = {}
        nodes = [node for node in graph.node if not self._fold_constant(node)]
        while nodes:
            node = nodes.pop(0)
            batch_norm = (
                nodes.pop(0) if node.op_type == "Conv" and nodes and _is_batch_norm_of(nodes[0], node) else None
            )
            operation = (
                self._convert_convolution(node, batch_norm) if node.op_type == "Conv" else self._convert_operation(node)
            )
            self._operations.append(
                (
                    operation,
                    [name for name in node.input if name not in self._constants],
                    (batch_norm or node).output[0],
                )
            )
        if not self._trainable_layers:
            raise EdgefaceError(f"{self._spec.file} cannot be fine-tuned, as it has no 1 x 1 convolution")
        with torch.no_grad():
            self(crops)

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for layer in self._trainable_layers.values() for parameter in layer.parameters]

    def __call__(self, crops: Sequence[Image]) -> Tensor:
        """Return L2-normalised embeddings with shape (crops, dimensions)."""
        pixels = torch.from_numpy(np.stack(crops)[..., :: -1 if self._spec.colour == "bgr" else 1].copy())
        activations = {
            self._input_name: ((pixels.permute(0, 3, 1, 2) - self._spec.mean) / self._spec.std).to(self._dtype)
        }
        for operation, input_names, output_name in self._operations:
            activations[output_name] = operation(*(activations[name] for name in input_names))
        return functional.normalize(activations[self._output_name].float())

    def save_tuning(self, path: Path, update_scale: float = 1) -> None:
        """Write a tuning file with the pack's existing updates, plus the new ones multiplied by `update_scale`."""
        base_arrays, arrays = dict(np.load(self._base_tuning_path)) if self._base_tuning_path else {}, dict[str, Any]()
        for name, layer in self._trainable_layers.items():
            up, down, bias = layer.export_factors()
            arrays[f"{name}/up"] = np.hstack([base_arrays.get(f"{name}/up", up[:, :0]), update_scale * up])
            arrays[f"{name}/down"] = np.vstack([base_arrays.get(f"{name}/down", down[:0]), down])
            arrays[f"{name}/bias"] = base_arrays.get(f"{name}/bias", 0) + update_scale * bias
        np.savez_compressed(path, **arrays)

    def _fold_constant(self, node: onnx.NodeProto) -> bool:
        """Evaluate `node` if all its inputs are constants, and return whether it was evaluated."""
        if is_constant := all(name in self._constants for name in node.input):
            outputs = ReferenceEvaluator(node).run(None, {name: self._constants[name] for name in node.input})
            self._constants[node.output[0]] = np.asarray(outputs[0])  # type: ignore[index]
        return is_constant

    def _get_constant_inputs(self, node: onnx.NodeProto) -> list[Tensor]:
        """Return the constant inputs of `node` or, for a batch normalisation, the equivalent gain and shift."""
        constants = [torch.tensor(self._constants[name]) for name in node.input if name in self._constants]
        if node.op_type != "BatchNormalization":
            return constants
        gamma, beta, mean, variance = constants
        gain = gamma / (variance + _get_attributes(node).get("epsilon", 1e-5)).sqrt()
        return [gain, beta - mean * gain]

    def _convert_convolution(self, node: onnx.NodeProto, batch_norm: onnx.NodeProto | None) -> Callable[..., Tensor]:
        """Return the PyTorch function for a Conv `node` with `batch_norm` folded in. Only a pointwise one trains."""
        (weight, *bias), attributes = self._get_constant_inputs(node), _get_attributes(node)
        gain, shift = (
            self._get_constant_inputs(batch_norm) if batch_norm else (torch.ones(len(weight)), torch.zeros(len(weight)))
        )
        weight, shift = weight * gain.view(-1, 1, 1, 1), sum(bias) * gain + shift
        strides, pads = {*attributes.get("strides", [1])}, {*attributes.get("pads", [0])}
        is_asymmetric = len(strides) > 1 or len(pads) > 1 or weight.shape[2] != weight.shape[3]
        if (
            is_asymmetric
            or max(attributes.get("dilations", [1])) > 1
            or attributes.get("auto_pad", b"NOTSET") != b"NOTSET"
        ):
            raise self._create_unsupported_error("a convolution that is dilated or not symmetric")
        stride_padding_groups = strides.pop(), pads.pop(), attributes.get("group", 1)
        if weight.shape[2] == 1 and stride_padding_groups == (1, 0, 1):
            layer = self._trainable_layers[node.output[0]] = _TrainablePointwiseConvolution(
                weight, shift, gain, self._rank
            )
            return layer
        weight, shift = weight.to(self._dtype), shift.to(self._dtype)
        return lambda x: _FrozenConvolution.apply(x, weight, shift, *stride_padding_groups)

    def _convert_operation(self, node: onnx.NodeProto) -> Callable[..., Tensor]:
        """Return the PyTorch function for a `node` with no trainable parameters, with its constant inputs bound."""
        operations: dict[str, Callable[..., Tensor]] = {
            "Add": torch.add,
            "Sub": torch.sub,
            "Mul": torch.mul,
            "Relu": torch.relu,
            "PRelu": _FrozenPRelu.apply,
            "BatchNormalization": lambda x, gain, shift: (x.movedim(1, -1) * gain + shift).movedim(-1, 1),
            "Dropout": lambda x, *_: x,
            "Flatten": lambda x: x.flatten(1),
            "Gemm": functional.linear,
        }
        if node.op_type not in operations or (node.op_type == "Gemm" and not _get_attributes(node).get("transB")):
            raise self._create_unsupported_error(f"the operation {node.op_type}")
        constants = [constant.to(self._dtype) for constant in self._get_constant_inputs(node)]
        return lambda *inputs: operations[node.op_type](*inputs, *constants)

    def _create_unsupported_error(self, feature: str) -> EdgefaceError:
        return EdgefaceError(f"{self._spec.file} cannot be fine-tuned, as it has {feature}; adapt without --finetune")


def _is_batch_norm_of(node: onnx.NodeProto, producer: onnx.NodeProto) -> bool:
    """Return whether `node` is a batch normalisation of the output of `producer`."""
    return node.op_type == "BatchNormalization" and node.input[0] == producer.output[0]


def _get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
