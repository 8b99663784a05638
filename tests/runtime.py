"""onnxruntime, for the tests of exported files."""

import onnxruntime


def session_of(path):
    """Load a file to run on one thread. More would spin as they wait, on other workers' cores."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)
