"""Write a few real photographs for the demo, from those that ship with scikit-image (public domain or CC0).

    python examples/photos.py FOLDER

FOLDER/photos gets three to classify, and FOLDER/calibration gets crops of others.
"""

import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

SHOWN = {"cat.jpg": "chelsea.png", "coffee.jpg": "coffee.png", "motorcycle.jpg": "motorcycle_left.png"}
CROPPED = "astronaut.png", "rocket.jpg", "camera.png", "coins.png", "grass.png", "brick.png", "ihc.png", "retina.jpg"
CROPS = 4


def photograph(name):
    with (files("skimage") / "data" / name).open("rb") as file:
        return Image.open(file).convert("RGB")


def main(folder):
    random = np.random.default_rng(0)
    for part in "photos", "calibration":
        (folder / part).mkdir(parents=True, exist_ok=True)
    for name, source in SHOWN.items():
        photograph(source).save(folder / "photos" / name, quality=95)
    for source in CROPPED:
        picture = photograph(source)
        for i in range(CROPS):
            side = int(min(picture.size) * random.uniform(0.5, 1))
            left, top = (random.integers(length - side + 1) for length in picture.size)
            crop = picture.crop((left, top, left + side, top + side))
            crop.save(folder / "calibration" / f"{Path(source).stem}{i}.jpg")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
