"""Fitting of an affine projection that moves a camera's face embeddings towards each person's template."""

import math
from typing import Any

import numpy as np
from scipy.optimize import minimize

from edgeface.common.arrays import Array, normalize_vectors
from edgeface.common.options import Loss
from edgeface.evaluation.fitting.margin_losses import apply_margin, compute_adacos_scale

# These regularise the projection towards the identity, relative to a total sample weight of 1 per person. A few dozen
# people span few embedding dimensions, so weaker regularisation would overfit to the people instead of their camera.
_RIDGE_PENALTY, _WEIGHT_DECAY = 6.0, 40.0
_LOGIT_SCALE = 16.0  # The papers use 64, which suits 100,000 people. With dozens of people, its gradient vanishes.
_MAX_LBFGS_ITERATIONS = 60


def fit_projection(probes: Array, labels: Array, templates: Array, loss: Loss) -> Array:
    """Return the affine projection, with shape (dimensions + 1, dimensions). Its last row is the offset.

    `probes` has shape (n, dimensions), `templates` has shape (people, dimensions), and `labels` has each probe's row
    in `templates`.
    """
    sample_weights = 1 / np.bincount(labels)[labels]  # Each person has the same total weight.
    inputs = np.column_stack([probes, np.ones(len(probes))])
    if loss == "ridge":
        # The target is the template scaled by the mean mated similarity. The rest is noise that cannot be predicted.
        mean_similarity = sample_weights @ np.vecdot(probes, templates[labels]) / sample_weights.sum()
        weighted_inputs = inputs.T * sample_weights
        regularizer = _RIDGE_PENALTY * np.eye(inputs.shape[1])
        delta = np.linalg.solve(
            weighted_inputs @ inputs + regularizer, weighted_inputs @ (mean_similarity * templates[labels] - probes)
        )
    else:
        delta = _minimize_classification_loss(inputs, labels, sample_weights, templates, loss)
    projection: Array = np.eye(*delta.shape) + delta
    return projection


def _minimize_classification_loss(
    inputs: Array, labels: Array, sample_weights: Array, templates: Array, loss: Loss
) -> Array:
    """Return the delta from the identity that best classifies the probes, with `templates` as the class weights.

    This requires the `lab` extra.
    """
    import autograd.numpy as grad
    from autograd import value_and_grad
    from autograd.scipy.special import logsumexp

    target_mask, shape = np.eye(len(templates))[labels], (inputs.shape[1], templates.shape[1])
    logit_scale, solution = _LOGIT_SCALE, np.zeros(math.prod(shape))

    def compute_loss(delta: Any) -> Any:
        projected_probes = inputs[:, :-1] + grad.dot(inputs, delta.reshape(shape))
        cosines = grad.dot(projected_probes, templates.T) / grad.linalg.norm(projected_probes, axis=1)[:, None]
        target_cosines = grad.sum(cosines * target_mask, axis=1)
        margin_cosines = apply_margin(target_cosines, loss, grad)
        logits = logit_scale * (cosines + target_mask * (margin_cosines - target_cosines)[:, None])
        return grad.dot(
            sample_weights, logsumexp(logits, axis=1) - logit_scale * margin_cosines
        ) + _WEIGHT_DECAY * grad.sum(delta**2)

    for _ in range(3 if loss == "adacos" else 1):
        if loss == "adacos":  # AdaCos has no margin. It sets the scale from the current scores of the probes.
            cosines = normalize_vectors(inputs[:, :-1] + inputs @ solution.reshape(shape)) @ templates.T
            mean_negative_sum = (np.exp(logit_scale * cosines) * (1 - target_mask)).sum(axis=1).mean()
            logit_scale = compute_adacos_scale(mean_negative_sum, float(np.median(cosines[target_mask > 0])))
        solution = minimize(
            value_and_grad(compute_loss),
            solution,
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": _MAX_LBFGS_ITERATIONS},
        ).x
    return solution.reshape(shape)
