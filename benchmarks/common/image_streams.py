"""The OSCL paper's streams: 1,000 training rows a task, and the standard test rows."""

import functools

import numpy as np
import scipy.ndimage

from jaxcl import datasets, features
from jaxcl.evaluation import Task

ROWS_PER_TASK = 1000


@functools.cache
def images(name, folder):
    """Training images in [0, 1], their labels, and the same for the test images."""
    data = getattr(datasets, name)(folder)
    X = data.X / np.float32(255)
    return X[~data.is_test], data.y[~data.is_test], X[data.is_test], data.y[data.is_test]


def hog(images):
    return np.asarray(features.hog(images))


def pixels(images):
    return images.reshape(len(images), -1)


def split(folder, seed, describe=hog, name="mnist"):
    """Five tasks of two consecutive classes."""
    X, y, X_test, y_test = images(name, folder)
    random, tested, tasks = np.random.default_rng(seed), describe(X_test), []
    for task in range(5):
        rows = random.choice(np.flatnonzero(y // 2 == task), ROWS_PER_TASK, replace=False)
        own = y_test // 2 == task
        tasks.append(Task(describe(X[rows]), y[rows], tested[own], y_test[own]))
    return tasks


def _domains(folder, seed, distortion, sizes, stride):
    """With a `stride`, each task is tested on every so many test rows, from its own start."""
    X, y, X_test, y_test = images("mnist", folder)
    random, tasks = np.random.default_rng(seed), []
    for task, size in enumerate(sizes):
        rows, distort = random.choice(len(X), size, replace=False), distortion(random)
        tested = slice(task % stride, None, stride)
        tasks.append(Task(distort(X[rows]), y[rows], distort(X_test[tested]), y_test[tested]))
    return tasks


def permuted(folder, seed, sizes=(ROWS_PER_TASK,) * 10, stride=1):
    """Tasks that each shuffle the raw pixels in their own way."""

    def distortion(random):
        order = random.permutation(28 * 28)
        return lambda images: pixels(images)[:, order]

    return _domains(folder, seed, distortion, sizes, stride)


def rotation(degrees):
    """A function from images to their turned pixels. It is linear, so it is worked out once."""
    each_pixel = np.eye(28 * 28, dtype=np.float32).reshape(-1, 28, 28)
    turn = pixels(scipy.ndimage.rotate(each_pixel, degrees, (1, 2), reshape=False, order=1))
    return lambda images: pixels(images) @ turn


def rotated(folder, seed, describe=hog, stride=1):
    """Ten tasks that each turn the images by one angle from U(0, 180) degrees."""

    def distortion(random):
        turn = rotation(random.uniform(0, 180))
        return lambda images: describe(turn(images).reshape(images.shape))

    return _domains(folder, seed, distortion, (ROWS_PER_TASK,) * 10, stride)


STREAMS = {
    "split MNIST": split,
    "split Fashion-MNIST": functools.partial(split, name="fashion_mnist"),
    "permuted MNIST": permuted,
    "rotated MNIST": rotated,
}
