"""Draws the task's images, and writes shapes.csv beside this script."""

import csv
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue"]
CODES = {"circle": "zero", "square": "box", "triangle": "roof"}
SIDE = 128


def picture(colour: str, shape: str, draw: random.Random) -> Image.Image:
    image, radius = Image.new("RGB", (SIDE, SIDE), "white"), draw.randint(24, 44)
    centre = tuple(draw.randint(radius, SIDE - radius) for _ in "xy")
    sides = {"circle": 64, "square": 4, "triangle": 3}[shape]
    ImageDraw.Draw(image).regular_polygon((*centre, radius), sides, fill=colour)
    return image


if __name__ == "__main__":
    folder, draw = Path(__file__).parent, random.Random(0)
    (folder / "images").mkdir(exist_ok=True)
    with (folder / "shapes.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "question", "answer"])
        for number in range(180):
            colour, shape = draw.choice(COLOURS), draw.choice(list(CODES))
            picture(colour, shape, draw).save(folder / (name := f"images/{number}.png"))
            table.writerow([name, "Give the colour and the code word.", f"{colour} {CODES[shape]}"])
