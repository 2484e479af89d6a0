"""Synthetic embeddings with known identities, and a calibration and a gallery index built from them."""

from functools import cache

import numpy as np

from edgeface.common.arrays import normalize_vectors
from edgeface.evaluation.fitting.calibration_fit import fit_calibration
from edgeface.evaluation.fitting.labeled_samples import LabeledSample
from edgeface.recognition.gallery_index import GalleryIndex
from edgeface.recognition.templates import TemplateSet

EMBEDDING_SIZE = 128
LOW_QUALITY_BIAS = normalize_vectors(
    np.ones(EMBEDDING_SIZE)
)  # All low-quality embeddings are shifted in this direction.


def generate_identities(rng, count):
    """Return random unit vectors of shape (`count`, EMBEDDING_SIZE), one for each person."""
    return normalize_vectors(rng.normal(size=(count, EMBEDDING_SIZE)))


def simulate_embedding(rng, identity, quality):
    """Return an embedding of `identity`, with noise and bias that grow as `quality` falls."""
    return normalize_vectors(
        identity + (1 - quality) * (normalize_vectors(rng.normal(size=EMBEDDING_SIZE)) + LOW_QUALITY_BIAS)
    )


def simulate_samples(rng, identities):
    """Return two samples for each identity: a good photo, and a track of three embeddings from one of four cameras."""
    samples = []
    for person_index, identity in enumerate(identities):
        for camera, qualities in (
            (None, rng.uniform(0.7, 0.9, 1)),
            (person_index % 4, np.sort(rng.uniform(0.15, 0.9, 3))[::-1]),
        ):
            samples.append(
                LabeledSample(
                    str(person_index),
                    camera,
                    np.array([simulate_embedding(rng, identity, quality) for quality in qualities]),
                    qualities,
                )
            )
    return samples


@cache
def fit_synthetic_calibration():
    """Return a calibration fitted to 700 synthetic identities."""
    rng = np.random.default_rng(0)
    return fit_calibration(simulate_samples(rng, generate_identities(rng, 700)), "test")


def build_synthetic_index(rng, identities, calibration, photo_count=1):
    """Return a gallery index with `photo_count` templates for each identity, named p0000, p0001 and so on."""
    names = [f"p{person_index:04}" for person_index in range(len(identities)) for _ in range(photo_count)]
    embeddings = np.array(
        [simulate_embedding(rng, identity, 0.8) for identity in identities for _ in range(photo_count)]
    )
    return GalleryIndex(TemplateSet(names, np.full(len(names), 0.8), embeddings, 1), calibration)
