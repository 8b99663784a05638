"""Fixed, untrained features to put in front of any rule.

They make a linear rule non-linear. Since they never change, statistics that were gathered at
different times can still be merged.
"""

from jaxcl.features._images import hog, random_convolutions
from jaxcl.features._random import FourierMap as FourierMap
from jaxcl.features._random import fourier_map as fourier_map
from jaxcl.features._random import random_relu
from jaxcl.features._random import relu_weights as relu_weights
from jaxcl.features._random import softened as softened

__all__ = ["hog", "random_convolutions", "random_relu"]
