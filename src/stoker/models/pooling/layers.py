"""The small layers of a pooler's head. They stay in float32, where they cost next to nothing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from stoker.checkpoint.sentence_transformers import DenseModule, LayerNormModule, PoolingMode
from stoker.errors import CheckpointError
from stoker.models.layers.layernorm import LayerNorm
from stoker.ops.interface import Activation
from stoker.weights.spec import ModelSpec, ParamScope

HeadLayer = Callable[[Tensor], Tensor]

_MODULE_ACTIVATIONS: dict[str, Activation | None] = {
    "Identity": None,
    "GELU": "gelu_erf",
    "ReLU": "relu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
}
_MODULE_NORM_EPS = 1e-5


class Head(NamedTuple):
    """The layers from a pooled vector to the output."""

    layers: Sequence[HeadLayer]
    mode: PoolingMode  # The pooling that they were trained on.


class Dense:
    """A linear layer, and then any activation."""

    def __init__(
        self,
        scope: ParamScope,
        in_features: int,
        out_features: int,
        activation: Activation | None = None,
        *,
        bias: bool = True,
    ) -> None:
        self.ops = scope.ops
        self.activation = activation
        self.weight = scope.declare_matrix({"weight": out_features}, in_features, dtype="float32")
        self.bias = scope.declare_vector({"bias": out_features}) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        x = self.ops.linear(x, self.weight.value, self.bias.value if self.bias else None)
        return self.ops.activate(x, self.activation) if self.activation else x


class Projection:
    """sentence-transformers' Dense module, whose input may be added to its output."""

    def __init__(self, scope: ParamScope, module: DenseModule) -> None:
        self.ops = scope.ops
        sizes = module.in_features, module.out_features
        self.dense = Dense(scope / "linear", *sizes, _module_activation(module), bias=module.bias)
        self.has_residual = module.use_residual
        self.residual = None
        if module.use_residual and module.in_features != module.out_features:
            self.residual = Dense(scope / "residual", *sizes, bias=False)

    def __call__(self, x: Tensor) -> Tensor:
        if not self.has_residual:
            return self.dense(x)
        return self.ops.add(self.dense(x), self.residual(x) if self.residual else x)


def build_modules(
    modules: Sequence[DenseModule | LayerNormModule], spec: ModelSpec, width: int
) -> tuple[list[HeadLayer], int]:
    """Build sentence-transformers' modules for vectors of this width, and give the final width."""
    layers: list[HeadLayer] = []
    for module in modules:
        scope = ParamScope(spec, f"{module.path}/")
        in_features = module.in_features if isinstance(module, DenseModule) else module.dimension
        if in_features != width:
            raise CheckpointError(
                f"The model's {module.path} takes vectors of {in_features:,} values, and is given "
                f"{width:,}.",
                "Check that every file comes from the same model, and any --pooler-config.",
            )
        if isinstance(module, DenseModule):
            layers.append(Projection(scope, module))
            width = module.out_features
        else:
            layers.append(LayerNorm(scope / "norm", width, _MODULE_NORM_EPS))
    return layers, width


def _module_activation(module: DenseModule) -> Activation | None:
    name = module.activation_function.rpartition(".")[2]
    if not module.activation_function.startswith("torch.nn.") or name not in _MODULE_ACTIVATIONS:
        raise CheckpointError(
            f"The model's {module.path} has the activation {module.activation_function!r}, which "
            "Stoker lacks.",
            f"It has torch.nn's {', '.join(_MODULE_ACTIVATIONS)}.",
        )
    return _MODULE_ACTIVATIONS[name]
