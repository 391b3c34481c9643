"""One-line hints for what PyTorch spells in another way."""

import inspect
import re
from collections.abc import Callable, Container
from functools import cache, partial, wraps
from typing import Any

from verify._exports import suggestion

_MODES = "The mode is the builder's: a training step trains, and `with b.eval_mode():` or an export does not"
_DEVICES = "A layer's weights take its input's dtype, and providers= chooses the device"

MODULE_ATTRIBUTES = {
    **dict.fromkeys(["train", "eval"], _MODES),
    **dict.fromkeys(["to", "cuda", "cpu", "half", "float", "double"], _DEVICES),
    "training": "Branch with `b.if_(b.training)`, where b is `x.builder`",
    "register_buffer": "Use self.state(name, array)",
    "register_parameter": "Use self.param(name, array)",
    "add_module": "Assign the module to an attribute, or put it in an nn.ModuleDict",
    "apply": "Choose a layer's initial weights with weight_init= and bias_init=",
    "requires_grad_": "Choose what is trained with Trainer(params=...) or Trainer(freeze=...)",
    "zero_grad": "Each step computes its own gradients, so there is nothing to clear",
}

# The arguments that PyTorch's layer takes first, and ours reads from its input.
_LEFT_OUT = {
    "Linear": "PyTorch's nn.Linear(4, 8) is nn.Linear(8)",
    "Conv": "PyTorch's nn.Conv2d(3, 8, 5, 2) is nn.Conv(8, 5, stride=2)",
    "ConvTranspose": "PyTorch's nn.ConvTranspose2d(3, 8, 4, 2) is nn.ConvTranspose(8, 4, stride=2)",
    "BatchNorm": "PyTorch's nn.BatchNorm2d(8) is nn.BatchNorm()",
    "InstanceNorm": "PyTorch's nn.InstanceNorm2d(8) is nn.InstanceNorm()",
    "GroupNorm": "PyTorch's nn.GroupNorm(2, 8) is nn.GroupNorm(2)",
    "MultiheadAttention": "PyTorch's nn.MultiheadAttention(64, 4) is nn.MultiheadAttention(4, batch_first=False)",
    **{kind: f"PyTorch's nn.{kind}(4, 8) is nn.{kind}(8, batch_first=False)" for kind in ("RNN", "GRU", "LSTM")},
}

_LOSSES = {
    "CrossEntropy": "cross_entropy",
    "BCEWithLogits": "binary_cross_entropy_with_logits",
    "BCE": "binary_cross_entropy_with_logits",
    "MSE": "mse_loss",
    "L1": "l1_loss",
    "Huber": "huber_loss",
    "SmoothL1": "smooth_l1_loss",
    "NLL": "nll_loss",
    "KLDiv": "kl_div",
    "CTC": "ctc_loss",
}
_ELSEWHERE = {
    **{f"{kind}Loss": f"Call builder.losses.{function}." for kind, function in _LOSSES.items()},
    **dict.fromkeys(["Parameter", "ParameterList", "ParameterDict"], "In a module, use self.param(name, array)."),
    "Buffer": "In a module, use self.state(name, array).",
    "Dropout1d": "Use nn.ChannelDropout(p).",
    "Dropout2d": "Use nn.ChannelDropout(p).",
    "Dropout3d": "Use nn.ChannelDropout(p).",
    "functional": "Activations are methods, such as x.relu(), and losses are in builder.losses.",
}


def missing_name(name: str, known: list[str]) -> str:
    """The message for `nn.<name>`, which does not exist."""
    stem = re.sub(r"^Lazy|[123]d$", "", name)
    if name in _ELSEWHERE:
        hint = _ELSEWHERE[name]
    elif stem in known:
        hint = f"nn.{stem} takes its sizes from its input" + (f": {_LEFT_OUT[stem]}." if stem in _LEFT_OUT else ".")
    else:
        hint = suggestion(name, known) or ""
    return f"builder.nn has no {name!r}. {hint}".strip()


def checking_arguments(init: Callable[..., None], kind: str) -> Callable[..., None]:
    """Makes a layer's constructor note its arguments, and explain those that do not fit."""

    @wraps(init)
    def checked(layer: object, /, *args: Any, **kwargs: Any) -> None:
        bind = partial(_signature(init).bind, None, *args, **kwargs)  # it is slow, so it waits until it is needed
        vars(layer).setdefault("_bind_arguments", bind)
        try:
            init(layer, *args, **kwargs)
        except TypeError:
            try:
                bind()
            except TypeError as error:
                raise TypeError(f"nn.{kind}: {error}. {_usage(kind, init, kwargs)}.") from None
            raise

    return checked


_signature = cache(inspect.signature)


def _usage(kind: str, init: Callable[..., None], given: Container[str]) -> str:
    if "inplace" in given:
        return "A value never changes, so leave out inplace="
    if "device" in given or "dtype" in given:
        return _DEVICES
    if kind in _LEFT_OUT:
        return f"The input gives its own size, and options go by keyword: {_LEFT_OUT[kind]}"
    parameters = [p.replace(annotation=p.empty) for p in _signature(init).parameters.values()][1:]
    return f"It is called as nn.{kind}{inspect.Signature(parameters)}"
