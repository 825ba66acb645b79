"""Fine-tune a classifier's head on the device, with the interpreter alone.

    python examples/finetune.py build personal.pocket     # on the laptop
    python examples/finetune.py learn personal.pocket     # on the phone: the converter is never imported

The features are learnt from the digits 0 to 4. The file then learns to tell 5 to 9 apart, which it has never seen.
"""

import sys

import digits
import numpy as np

import pocketgraph as pg

BATCH = 16


def build(path):
    (images, classes), _ = digits.load_digits()
    pg.manual_seed(0)
    pretrained = digits.network(pg.nn)
    digits.train(pretrained, images[classes < 5], classes[classes < 5])

    features = pretrained[:6].requires_grad_(False).eval()
    head = pg.nn.Linear(32 * 4 * 4, 5)
    optimizer = pg.optim.Adam(head.parameters(), lr=1e-2)

    def predict(image):
        return {"scores": head(features(image))}

    def train(images, classes):
        loss = pg.nn.functional.cross_entropy(head(features(images)), classes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return {"loss": loss}

    # What `train` changes, the head and the optimizer's moments, becomes state that both entry points share.
    examples = {"predict": (images[:1],), "train": (images[:BATCH], classes[:BATCH] % 5)}
    pg.convert({"predict": predict, "train": train}, examples).save(path)


def learn(path):
    (images, classes), (test_images, test_classes) = (
        (images[classes >= 5], classes[classes >= 5] - 5) for images, classes in digits.load_digits()
    )
    interpreter = pg.Interpreter(path)

    def accuracy():
        found = [interpreter.run(image[None], entry="predict")["scores"].argmax() for image in test_images]
        return np.mean(found == test_classes)

    print(f"before: {accuracy():.1%} of {len(test_images)} held-out digits")
    for epoch in range(1, 4):
        batches = (slice(start, start + BATCH) for start in range(0, len(images) - BATCH + 1, BATCH))
        losses = [interpreter.run(images[batch], classes[batch], entry="train")["loss"] for batch in batches]
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}")
    print(f"after: {accuracy():.1%}")


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("build", "learn"):
        sys.exit("usage: finetune.py build|learn FILE.pocket")
    {"build": build, "learn": learn}[sys.argv[1]](sys.argv[2])
