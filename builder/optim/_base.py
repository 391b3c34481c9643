"""The base class of optimizers. An optimizer holds only its settings, so trainers can share one."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from numpy.typing import ArrayLike

from builder._ir.value import Value
from builder._util.errors import BuildError
from verify._exports import Array

State = Mapping[str, Value]
# Takes a weight, its gradient and its state. Returns the new weight and the new state.
UpdateRule = Callable[[Value, Value, State], tuple[Value, State]]


class Optimizer(ABC):
    """The base class of optimizers. A subclass defines `init_state` and `update`.

    The trainer adds clipping, schedules, accumulation, master weights, data parallelism and checkpoints. The arguments
    of the constructor are the options of a parameter group, so keep each in an attribute of the same name.

    Attributes:
        lr: The learning rate, before the schedule.
        elementwise: Whether each element's update reads only that element, whatever the weight's shape. If so, the
            trainer joins small weights and splits large ones, which is faster. A subclass does not inherit it.

    Example:
        >>> class Adagrad(optim.Optimizer):
        ...     elementwise = True
        ...
        ...     def init_state(self, weight):
        ...         return {"sum": 0}
        ...
        ...     def update(self, weight, grad, state, lr, step):
        ...         total = state["sum"] + grad * grad
        ...         return weight - lr * grad / (total.sqrt() + 1e-10), {"sum": total}
        >>> b = Builder()
        >>> w = b.param("w", 1.0)
        >>> loss = Trainer(w * w, Adagrad(lr=0.5)).step({})
        >>> float(b.run(w))
        0.5
    """

    elementwise: ClassVar[bool] = False
    lr: float

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Explains PyTorch's form, in which the weights come first."""
        if args and isinstance(args[0], list) and any(isinstance(item, Value | dict) for item in args[0]):
            name = cls.__name__
            raise TypeError(f"{name} takes no weights. Write Trainer(loss, {name}(lr=...), params=weights).")
        return super().__new__(cls)

    def __init__(self, lr: float = 1e-3) -> None:
        self.lr = lr

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Makes each class state `elementwise` itself, since a variant of Adam need not be elementwise."""
        super().__init_subclass__(**kwargs)
        cls.elementwise = vars(cls).get("elementwise", False)

    def init_state(self, weight: Array) -> Mapping[str, ArrayLike]:
        """Returns the arrays to keep for one weight, by name. By default there are none.

        Args:
            weight: The weight's current elements, as float32 or float64. Read-only.

        Returns:
            For each name an array of any shape, or a Python number, which fills an array like `weight`. Floats take the
            dtype of `weight`. The names go into checkpoints.
        """
        return {}

    @abstractmethod
    def update(self, weight: Value, grad: Value, state: State, lr: Value, step: Value) -> tuple[Value, State]:
        """Adds the nodes that update one weight. It runs while a trainer is made, and not at each step.

        Args:
            weight: The weight, as float32 or float64.
            grad: Its gradient, after accumulation, the sum over the ranks and clipping.
            state: The values of the arrays that `init_state` gave.
            lr: The scheduled learning rate, a scalar of the weight's dtype.
            step: The number of this update of this weight, from 1, also a scalar of that dtype.

        Returns:
            The new weight and the new state, with the shapes and names of the old ones.
        """

    def __repr__(self) -> str:
        options = [f"{name}={getattr(self, name)!r}" for name in self._options() if hasattr(self, name)]
        return f"{type(self).__name__}({', '.join(options)})"

    def _rule(self, lr: Value, step: Value) -> UpdateRule:
        """Returns `update` for one step. A subclass may compute here what all weights share."""
        return lambda weight, grad, state: self.update(weight, grad, state, lr, step)

    @property
    def _is_built_in(self) -> bool:
        return type(self).__module__.startswith("builder.optim.")

    def _options(self) -> list[str]:
        return list(inspect.signature(type(self).__init__).parameters)[1:]

    def _with_options(self, options: Mapping[str, Any]) -> Self:
        """Constructs the optimizer again, so that what its constructor derives from the options follows them."""
        if lacking := [name for name in self._options() if not hasattr(self, name)]:
            raise BuildError(
                f"A parameter group needs the options of {type(self).__name__}, which has no attributes {lacking}. "
                "Name each argument of its constructor, and keep it in an attribute of that name."
            )
        return type(self)(**{name: getattr(self, name) for name in self._options()} | dict(options))
