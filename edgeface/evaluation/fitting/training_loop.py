"""The fine-tuning loop, used for both the built-in packs and `adapt --finetune`."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch.nn import functional

from edgeface.common.arrays import Array, Image
from edgeface.common.options import Loss
from edgeface.evaluation.fitting.margin_losses import apply_margin, compute_adacos_scale
from edgeface.evaluation.fitting.tunable_embedder import TunableEmbedder

BATCH_SIZE = 16
_LOGIT_SCALE = 36.0  # Cosines are multiplied by this in the softmax that separates a face from other people's.
_CLASSIFICATION_WEIGHT = 0.9  # The classification loss is multiplied by this and divided by the logit scale.
_WARMUP_STEPS = 30


def train_embedder(
    embedder: TunableEmbedder,
    sample_batch: Callable[[], tuple[Sequence[Image], Array]],
    targets: Array,
    person_labels: Array,
    loss: Loss,
    step_count: int,
    learning_rate: float,
) -> Iterator[float]:
    """Train `embedder` to map crops to their target embeddings, and yield the loss of each step.

    `sample_batch` returns crops and each crop's row in `targets`, which has shape (n, dimensions). `person_labels` has
    the person index of each row. The `ridge` loss is only the distance to the target; the other losses add a
    classification term over the people.
    """
    target_tensor, labels, logit_scale = torch.tensor(targets), torch.tensor(person_labels), _LOGIT_SCALE
    mean_target = target_tensor.mean(0)
    class_weights = functional.normalize(target_tensor - mean_target)
    optimizer = torch.optim.Adam(embedder.parameters, learning_rate, betas=(0.9, 0.98), fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARMUP_STEPS, 1 - step / step_count)
    )
    for _ in range(step_count):
        crops, target_rows = sample_batch()
        embeddings = embedder(crops)
        losses = (embeddings - target_tensor[target_rows]).norm(dim=1)
        if loss != "ridge":
            cosines = functional.normalize(embeddings - mean_target) @ class_weights.T
            target_cosines = cosines[range(len(target_rows)), target_rows]
            negative_logsumexp = (
                (logit_scale * cosines).masked_fill(labels[target_rows, None] == labels, -1e4).logsumexp(1)
            )
            classification_losses = functional.softplus(
                negative_logsumexp - logit_scale * apply_margin(target_cosines, loss, torch)
            )
            losses = losses + _CLASSIFICATION_WEIGHT / logit_scale * classification_losses
            if loss == "adacos":
                logit_scale = compute_adacos_scale(
                    negative_logsumexp.exp().mean().item(), target_cosines.median().item()
                )
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
        scheduler.step()
        yield losses.mean().item()
