"""Trains an early-exit classifier on scikit-learn's digits, and writes it to early_exit.onnx.

Each image leaves at the first stage that is sure of it, so the later stages compute only the hard images of a batch.
"""

import numpy as np
import onnx
import onnxruntime
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from builder import Builder, Trainer, nn, optim

SURE = 0.9


class Stage(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body, self.head = nn.Linear(width), nn.Linear(10)

    def forward(self, x):
        features = self.body(x).relu()
        return features, self.head(features)


class EarlyExit(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.stages = nn.ModuleList([Stage(width) for width in widths])

    def forward(self, image, label, depth=0):
        """For one image: its logits, the stage at which it leaves, and the loss of the stages that it passes."""
        features, logits = self.stages[depth](image)
        loss = -logits.log_softmax()[label]
        if depth == len(self.stages) - 1:
            return logits, depth, loss
        with image.builder.if_(logits.softmax().max() > SURE) as cond:
            cond.yield_(logits, depth, loss)
        with cond.else_():
            later_logits, later_depth, later_loss = self.forward(features, label, depth + 1)
            cond.yield_(later_logits, later_depth, loss + later_loss)
        return cond.results()


digits = load_digits()
pixels = (digits.data / 16).astype(np.float32)
images, held_out, labels, answers = train_test_split(pixels, digits.target, test_size=0.2, random_state=0)

b = Builder()
x = b.input("x", "float32", ["N", 64])
label = b.input("label", "int64", ["N"])
logits, stage, loss = b.vmap(EarlyExit([32, 128, 256]))(x, label)

trainer = Trainer(loss.mean(), optim.AdamW(lr=5e-3))
trainer.fit({"x": images, "label": labels}, epochs=20, batch_size=50)
onnx.save(trainer.export({"logits": logits, "stage": stage}), "early_exit.onnx")

# From here on nothing of onnxwright runs. All images go in as one batch, and the export needs no labels.
scores, stages = onnxruntime.InferenceSession("early_exit.onnx").run(None, {"x": held_out})
for depth, count in enumerate(np.bincount(stages)):
    print(f"stage {depth}: {count} images leave")
print(f"held-out accuracy: {np.mean(scores.argmax(1) == answers):.1%} of {len(answers)} images")
