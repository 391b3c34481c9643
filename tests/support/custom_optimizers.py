"""Optimizers as users write them, each with the same rule in NumPy."""

import numpy as np

from builder import optim


class Lamb(optim.Optimizer):
    def __init__(self, lr=0.05, weight_decay=0.1):
        self.lr, self.weight_decay = lr, weight_decay

    def init_state(self, weight):
        return {"mean": 0, "square": np.zeros_like(weight), "ratio": np.ones(())}

    def update(self, weight, grad, state, lr, step):
        mean, square = 0.9 * state["mean"] + 0.1 * grad, 0.99 * state["square"] + 0.01 * grad * grad
        direction = mean / (1 - 0.9**step) / ((square / (1 - 0.99**step)) ** 0.5 + 1e-3) + self.weight_decay * weight
        ratio = ((weight * weight).sum() / (direction * direction).sum()) ** 0.5
        return weight - lr * ratio * direction, {"mean": mean, "square": square, "ratio": ratio}


class InNumPy:
    """Applies an optimizer whose `update` also takes arrays to each weight by itself, in float64."""

    def __init__(self, optimizer, weights):
        self.optimizer, self.weights = optimizer, {name: w.astype(np.float64) for name, w in weights.items()}
        self.states = {name: optimizer.init_state(w) for name, w in self.weights.items()}
        self.steps = dict.fromkeys(weights, 0)

    def step(self, grads):
        for name, grad in grads.items():
            self.steps[name] += 1
            self.weights[name], self.states[name] = self.optimizer.update(
                self.weights[name], grad, self.states[name], self.optimizer.lr, self.steps[name]
            )
