"""Adaptation of a pack to one kind of camera, by projection or fine-tuning, following BWCFace (Almadan et al.)."""

from collections import Counter
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from edgeface.common.errors import EdgefaceError
from edgeface.common.options import Loss
from edgeface.common.parallel import ProgressCallback, map_inputs
from edgeface.evaluation.fitting.calibrate import check_output_absent, write_pack
from edgeface.evaluation.fitting.calibration_fit import MIN_PEOPLE_TIGHTEN, tighten_calibration
from edgeface.evaluation.fitting.labeled_samples import LabeledSample, SampleExtractor, build_sample_index
from edgeface.evaluation.fitting.projection import fit_projection
from edgeface.evaluation.fitting.validation import (
    AdaptationResult,
    PersonSamples,
    check_person_count,
    create_adaptation_result,
    group_samples_by_person,
    validate_folds,
)
from edgeface.gallery.calibration_file import load_calibration
from edgeface.gallery.enrollment import list_labeled_files
from edgeface.inference.packs import Pack
from edgeface.media.file_discovery import CLIP_SUFFIXES, PHOTO_SUFFIXES
from edgeface.recognition.calibration import Calibration
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder

_MAX_FOLDS = 4


def adapt_pack(
    pack: Pack,
    faces_directory: Path,
    output_directory: Path,
    loss: Loss,
    finetune_steps: int | None,
    progress: ProgressCallback | None,
) -> AdaptationResult:
    """Adapt `pack` to the labelled files in `faces_directory`, and write it if it improves on held-out people.

    The embedder is fine-tuned if `finetune_steps` is given. Otherwise a projection is fitted.
    """
    if finetune_steps and pack.manifest.embedder.kind != "onnx":
        raise EdgefaceError(f"the {pack.name} pack cannot be fine-tuned, as its embedder is not an ONNX model")
    if finetune_steps and not find_spec("torch"):
        raise EdgefaceError("--finetune needs PyTorch: install edgeface[finetune], the `finetune` extra")
    if not finetune_steps and loss != "ridge" and not find_spec("autograd"):
        raise EdgefaceError(f"--loss {loss} needs autograd: install edgeface[lab], the `lab` extra")
    check_output_absent(pack, output_directory)
    base_calibration = load_calibration(pack)
    (files, problems) = list_labeled_files(faces_directory, PHOTO_SUFFIXES | CLIP_SUFFIXES)
    file_counts = Counter(person for person, _ in files)
    check_person_count(sum(count > 1 for count in file_counts.values()))
    files = [file for file in files if file_counts[file[0]] > 1]
    # Simulation is disabled, because the goal is to learn the real camera.
    extractor = SampleExtractor(
        FaceCropper(pack), Embedder(pack), simulated_frame_count=0, calibration=base_calibration
    )
    output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    if finetune_steps:
        from edgeface.evaluation.fitting.finetune import finetune_pack

        result = finetune_pack(
            pack, extractor, files, output_directory, loss, finetune_steps, progress or (lambda _: None)
        )
        return replace(result, problems=problems + result.problems)
    samples_per_file = map_inputs(extractor, files, problems, progress)
    calibration, result = adapt_calibration(
        base_calibration, [sample for samples in samples_per_file for sample in samples], loss
    )
    manifest_path = write_pack(pack, calibration, output_directory, "adapted") if calibration else None
    return replace(result, manifest=manifest_path, problems=problems)


def adapt_calibration(
    base_calibration: Calibration, samples: list[LabeledSample], loss: Loss
) -> tuple[Calibration | None, AdaptationResult]:
    """Return `base_calibration` with a projection fitted to `samples`, and the cross-validation result.

    The calibration is None if cross-validation shows no improvement.
    """
    people = group_samples_by_person(samples)
    fold_count = min(len(people) // MIN_PEOPLE_TIGHTEN, _MAX_FOLDS)
    folds, fold_calibrations = [people[fold_index::fold_count] for fold_index in range(fold_count)], []
    for fold in folds:
        training_people = [person for training_fold in folds if training_fold is not fold for person in training_fold]
        fold_calibrations.append(
            base_calibration.replace_fields(projection=_fit_people_projection(training_people, base_calibration, loss))
        )
    result = create_adaptation_result(
        people, validate_folds(folds, [base_calibration] * fold_count), validate_folds(folds, fold_calibrations)
    )
    if not result.better:
        return None, result

    # Scores of training people are optimistic, so each fold tightens with the projection fitted to the other folds.
    calibration = result.widened(base_calibration)
    for fold, fold_calibration in zip(folds, fold_calibrations, strict=True):
        held_out_samples = [sample for person in fold for sample in (person.template, *person.probes)]
        calibration = tighten_calibration(
            calibration.replace_fields(projection=fold_calibration.projection), held_out_samples
        )
    return calibration.replace_fields(projection=_fit_people_projection(people, base_calibration, loss)), result


def _fit_people_projection(people: list[PersonSamples], calibration: Calibration, loss: Loss) -> list[list[float]]:
    """Fit a projection from each person's probes to their reference, in the form that a Calibration stores."""
    probes = np.array(
        [probe.compute_fused_embedding(calibration).vector for person in people for probe in person.probes]
    )
    labels = np.repeat(range(len(people)), [len(person.probes) for person in people])
    index = build_sample_index([person.reference for person in people], calibration)
    row_by_person = {name: row for row, name in enumerate(index.person_names)}
    templates = index.get_fused_embeddings()[[row_by_person[person.reference.person] for person in people]]
    projection: list[list[float]] = fit_projection(probes, labels, templates, loss).round(5).tolist()
    return projection
