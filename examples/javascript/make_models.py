"""Write the files that the page needs: a model that names colours, and a learner that corrects it.

Usage: python make_models.py
"""

import json
from pathlib import Path

import numpy as np
import onnx

import jaxcl

TYPICAL = {
    "black": (20, 20, 20),
    "blue": (50, 90, 220),
    "brown": (125, 80, 40),
    "green": (70, 185, 80),
    "grey": (135, 135, 135),
    "orange": (245, 145, 35),
    "pink": (240, 130, 185),
    "purple": (140, 55, 180),
    "red": (215, 35, 45),
    "white": (240, 240, 240),
    "yellow": (230, 225, 65),
}
here = Path(__file__).parent

# Any model could be shipped. This one learns from colours that are scattered about typical ones.
names = np.repeat(list(TYPICAL), 100)
colours = np.random.default_rng(0).normal([TYPICAL[name] for name in names], 35)
shipped = jaxcl.ContinualClassifier("discriminant").fit(colours, names)
jaxcl.export(shipped, here / "shipped.onnx")

# With no people to learn the settings from, `fit` only sets the scales.
users = jaxcl.PersonalizedClassifier(shipped.classes_).fit(colours)
jaxcl.export(users, here / "step.onnx", learn=True)

# onnxruntime-web cannot read a file's metadata.
metadata = {
    each.key: json.loads(each.value) for each in onnx.load(here / "step.onnx").metadata_props
}
(here / "step.json").write_text(json.dumps(metadata))
