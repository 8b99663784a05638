"""A proxy, as in `proxies`, for OSCL and SPCA."""

import jax.numpy as jnp
from jax import Array

from jaxcl import oscl
from jaxcl._core.arrays import Tensor, divide
from jaxcl._core.containers import container, static
from jaxcl.rules.votes import Votes, plain_labels
from jaxcl.selection.proxies import Questions


@container
class VotesProxy:
    """The labels of all folds, scored by each class's worst contest."""

    problem: oscl.Problem
    questions: Questions
    layer: Tensor
    centre: Tensor
    scale: Tensor
    optimised: bool = static()
    placement: str = static()
    known: bool = static()

    def errors(self, task_weights: Array) -> Array:
        """(judged tasks,)."""
        problem, questions = self.problem, self.questions
        weights = jnp.pad(task_weights, (0, problem.tasks - len(task_weights)))
        if self.optimised:
            fit = oscl.optimize(problem, weights, threshold="task" if self.known else "shared")
        else:
            fit = plain_labels(problem, weights, reweighted=True)
        classifier = oscl.classifier(problem, fit, placement=self.placement)
        votes = Votes(classifier, self.layer, self.centre, self.scale)
        return divide(
            *questions.tally(votes.margins(questions.X, questions.told, questions.allowed))
        )
