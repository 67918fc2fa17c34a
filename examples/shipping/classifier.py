"""Builds a small network for C: classifier.o, classifier.h, and an image with its scores to check it by.

python examples/shipping/classifier.py [TARGET]
cc -O2 -I. examples/shipping/classify.c classifier.o -pthread -lm -o classify && ./classify
"""

import sys

import kernelfarm as kf
import numpy as np
from kernelfarm import nn

random = np.random.default_rng(0)
image = kf.placeholder((1, 3, 16, 16), name="image")
filters, classes = kf.placeholder((16, 3, 3, 3), name="filters"), kf.placeholder((10, 16), name="classes")
features = nn.mean(nn.relu(nn.conv2d(image, filters, pad=1)), axis=(2, 3))
logits = nn.dense(features, classes)
scores = kf.compute(logits.shape, lambda n, c: logits[n, c], name="scores")
weights = {each: random.standard_normal(each.shape, np.float32) for each in (filters, classes)}
model = kf.Model([image], [scores], weights=weights, name="classifier")

target = sys.argv[1] if len(sys.argv) > 1 else "native"
module = kf.compile(model, target, threads=2, pools={"fast": 4096, "main": None})
module.save("classifier.o")
print(module.plan)

pixels = random.standard_normal(image.shape, np.float32)
padded = np.pad(pixels[0], ((0, 0), (1, 1), (1, 1)))
windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
expected = weights[classes] @ np.einsum("cyxij,fcij->fyx", windows, weights[filters]).clip(0).mean((1, 2))
np.concatenate([pixels.ravel(), expected]).tofile("sample.bin")
