"""A physics-informed network. It solves the heat equation from the equation alone, with no samples of the solution.

For x and t from 0 to 1: u_t = DIFFUSIVITY * u_xx, with u(x, 0) = sin(pi x) and u(0, t) = u(1, t) = 0.
"""

import numpy as np

from builder import Builder, Trainer, nn, optim

DIFFUSIVITY, STEPS = 0.1, 1000


class Temperature(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.hidden = nn.ModuleList([nn.Linear(width), nn.Linear(width)])
        self.out = nn.Linear(1)

    def forward(self, x, t):
        h = np.stack([x, t], axis=1) * 2 - 1
        for layer in self.hidden:
            h = np.tanh(layer(h))
        return self.out(h)[:, 0]


b = Builder()
x, t = b.input("x", "float32", ["N"]), b.input("t", "float32", ["N"])
net = Temperature()
u = net(x, t)

# Each u depends only on its own point, so the gradient of their sum holds each one's derivative.
u_x, u_t = b.grad(u, [x, t])
(u_xx,) = b.grad(u_x, [x])

zero = np.zeros_like(x)
errors = [u_t - DIFFUSIVITY * u_xx, net(x, zero) - np.sin(np.pi * x), net(zero, t), net(zero + 1, t)]
loss = sum(np.mean(error**2) for error in errors)

trainer = Trainer(loss, optim.Adam(lr=1e-2), schedule=optim.Cosine(STEPS))
rng = np.random.default_rng(0)
for step in range(STEPS):
    value = trainer.step({x: rng.random(128), t: rng.random(128)})
    if step % 200 == 0:
        print(f"step {step}: loss {value:.2e}")

xs, ts = (grid.ravel() for grid in np.meshgrid(np.linspace(0, 1, 51), np.linspace(0, 1, 51)))
exact = np.exp(-DIFFUSIVITY * np.pi**2 * ts) * np.sin(np.pi * xs)
print(f"largest error against the exact solution: {np.abs(b.run(u, {x: xs, t: ts}) - exact).max():.4f}")
