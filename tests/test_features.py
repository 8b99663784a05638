import numpy as np
import pytest
import scipy.signal
import skimage.feature
from numpy.testing import assert_allclose

from jaxcl import datasets, features


def check_hog(images, cell=4, block=2, orientations=9):
    expected = [
        skimage.feature.hog(
            image.astype(float), orientations, (cell, cell), (block, block), "L2-Hys"
        )
        for image in images
    ]
    assert_allclose(features.hog(images, cell, block, orientations), expected, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"cell": 5, "block": 3, "orientations": 8}])
def test_hog_equals_scikit_image_on_odd_sizes_and_exact_angles(options):
    random = np.random.default_rng(0)
    check_hog(
        np.concatenate(
            [random.random((2, 23, 31)), random.integers(0, 3, (2, 23, 31)), np.zeros((1, 23, 31))]
        ),
        **options,
    )


def test_hog_equals_scikit_image_on_mnist(data_folder):
    check_hog(datasets.mnist(data_folder).X[:100])


def test_random_convolutions_are_pooled_rectified_correlations():
    image = np.random.default_rng(0).random((9, 9))
    bank = np.random.RandomState(0).standard_normal((25, 1))
    response = scipy.signal.correlate2d(image, (bank - bank.mean()).reshape(5, 5) / 5, "valid")
    tent = np.outer(*[[0.6, 0.8, 1, 0.8, 0.6]] * 2)
    expected = [np.average(np.maximum(sign * response, 0), weights=tent) ** 0.5 for sign in (1, -1)]
    assert_allclose(
        features.random_convolutions(image[None], filters=1, grid=1)[0], expected, rtol=1e-4
    )


def test_random_relu_approximates_the_arc_cosine_kernel():
    mapped = np.asarray(features.random_relu(np.eye(2), 20_000))
    assert_allclose(
        2 * mapped @ mapped.T / 20_000, [[0.5, 0.5 / np.pi], [0.5 / np.pi, 0.5]], atol=0.02
    )
