"""Train a small CNN on handwritten digits, convert it to int8, run the file and compare the two.

    python examples/digits.py [OUTPUT.pocket]

The data is the test part of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository, CC BY 4.0): 1,797 pictures of 8 by 8 pixels, which ship with scikit-learn.
"""

import sys
import time
from pathlib import Path

import numpy as np

import pocketgraph as pg

EPOCHS, BATCH = 5, 32


def network(nn):
    """`nn` is `pg.nn`. Given `torch.nn`, this builds the same network in PyTorch."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def load_digits():
    """Images and classes to train on, and a quarter of them held out."""
    from sklearn import datasets

    digits = datasets.load_digits()
    images, classes = (digits.images[:, None] / 16).astype(np.float32), digits.target
    held_out, kept = np.split(np.random.default_rng(0).permutation(len(images)), [len(images) // 4])
    return (images[kept], classes[kept]), (images[held_out], classes[held_out])


def train(model, images, classes):
    batches = pg.utils.data.DataLoader(pg.utils.data.TensorDataset(images, classes), BATCH, shuffle=True)
    optimizer = pg.optim.Adam(model.parameters(), lr=5e-3)
    schedule = pg.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for epoch in range(1, EPOCHS + 1):
        total = 0.0
        for x, y in batches:
            loss = pg.nn.functional.cross_entropy(model(x), y, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        schedule.step()
        print(f"epoch {epoch:2}: loss {total / len(batches):.3f}")


def main(path="digits.pocket"):
    (images, classes), (test_images, test_classes) = load_digits()
    pg.manual_seed(0)
    model, start = network(pg.nn), time.perf_counter()
    train(model, images, classes)
    print(f"trained on {len(images)} digits in {time.perf_counter() - start:.1f} s")
    with pg.no_grad():
        expected = model.eval()(pg.tensor(test_images)).argmax(1).numpy()

    converted = pg.convert(model, (images[:1],), quantize="int8", calibration=images[:200], labels=list("0123456789"))
    converted.save(path)
    interpreter = pg.Interpreter(path)
    found = np.array([interpreter.run(image[None])["output"].argmax() for image in test_images])

    accuracies = np.mean(expected == test_classes), np.mean(found == test_classes)
    print(f"float32: {accuracies[0]:.1%} of {len(test_images)} held-out digits")
    print(f"int8:    {accuracies[1]:.1%}, with the same answer on {np.mean(found == expected):.1%}")
    print(f"{path}: {Path(path).stat().st_size / 1000:.0f} kB, {converted.sqnr:.1f} dB of signal to noise")
    return accuracies


if __name__ == "__main__":
    main(*sys.argv[1:2])
