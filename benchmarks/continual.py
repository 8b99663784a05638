"""OSCL and SPCA on split MNIST (class-incremental) and permuted MNIST (domain-incremental)."""

from benchmarks.common import harness
from benchmarks.common.image_streams import STREAMS
from jaxcl import ContinualClassifier
from jaxcl.evaluation import accuracy_matrix

PUBLISHED = {"split MNIST": 91.2, "permuted MNIST": 77.4}


def main(arguments):
    row = harness.table("Accuracy, %", "stream", "rule", "mean", "final", "published mean")
    for name, published in PUBLISHED.items():
        for rule in ("spca", "oscl"):
            streams = (STREAMS[name](arguments.data, seed) for seed in range(arguments.seeds))
            runs = [accuracy_matrix(ContinualClassifier(rule), tasks) for tasks in streams]
            mean, final = (
                harness.percent([getattr(run, part) for run in runs]) for part in ("mean", "final")
            )
            row(name, rule, mean, final, published if rule == "oscl" else "")


if __name__ == "__main__":
    harness.run(main, quick={"seeds": 1}, seeds=5)
