"""The image sets of the benchmarks, cut from the twelve nature photographs of Debian's `mate-backgrounds`.

Set PHOTOS to a folder that holds them: `apt-get download mate-backgrounds`, and unpack it with `dpkg-deb -x`.
"""

import os
import random
from pathlib import Path

from PIL import Image

DATA = Path(__file__).parent / "data" / "images"
SETS = {"small": (500, 375, 1280), "medium": (1200, 800, 320), "large": (4000, 3000, 80)}  # Width, height and number
N_CLASSES = 4


def _photographs() -> list[Image.Image]:
    files = sorted(Path(os.environ.get("PHOTOS", "/usr/share/backgrounds/mate")).rglob("nature/*.jpg"))
    if not files:
        raise SystemExit(__doc__)
    return [Image.open(file).convert("RGB") for file in files]


def image_set(name: str) -> Path:
    "A folder of JPEG files, with a folder for each class. An image's class says which photographs it was cut from."
    if not DATA.exists():
        photographs, rng, draft = _photographs(), random.Random(0), DATA.with_name("images-draft")
        for set_name, (width, height, n_images) in SETS.items():
            for number in range(n_images):
                source = number % len(photographs)
                whole = photographs[source]
                w = int(min(whole.width, whole.height * width / height) * rng.uniform(0.6, 1))
                h = w * height // width
                left, top = rng.randint(0, whole.width - w), rng.randint(0, whole.height - h)
                part = whole.resize((width, height), Image.BILINEAR, (left, top, left + w, top + h))
                file = draft / set_name / f"class{source % N_CLASSES}" / f"{number}.jpg"
                file.parent.mkdir(parents=True, exist_ok=True)
                part.save(file, quality=90)
        draft.rename(DATA)
    return DATA / name
