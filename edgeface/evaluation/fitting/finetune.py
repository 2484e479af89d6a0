"""Fine-tuning of a pack's embedder for one kind of camera, following BWCFace (Almadan et al.). It requires PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from edgeface.common.arrays import Array, Image, normalize_vectors
from edgeface.common.checksum import compute_sha256
from edgeface.common.options import Loss
from edgeface.common.parallel import ProgressCallback, map_inputs
from edgeface.evaluation.fitting.calibrate import FINETUNED_PREFIX, write_pack
from edgeface.evaluation.fitting.calibration_fit import MIN_PEOPLE_TIGHTEN, tighten_calibration
from edgeface.evaluation.fitting.labeled_samples import CropSet, LabeledSample, SampleExtractor
from edgeface.evaluation.fitting.training_loop import BATCH_SIZE, train_embedder
from edgeface.evaluation.fitting.tunable_embedder import TunableEmbedder
from edgeface.evaluation.fitting.validation import (
    AdaptationResult,
    PersonSamples,
    create_adaptation_result,
    group_samples_by_person,
    validate_folds,
)
from edgeface.inference.packs import Pack, Weights
from edgeface.recognition.calibration import Calibration
from edgeface.vision.embedder import Embedder
from edgeface.vision.occlusion import MAJOR_OCCLUSIONS
from edgeface.vision.synthetic_occlusion import get_enrollment_occluder

_LORA_RANK, _LEARNING_RATE = 16, 5e-4
_HELD_OUT_PEOPLE_FRACTION = 1 / 3
# Anchors are crops whose embeddings must not change, so that existing galleries remain compatible.
_ANCHORS_PER_BATCH = BATCH_SIZE // 4
_READING_PROGRESS_FRACTION, _TRAINING_PROGRESS_FRACTION = 0.2, 0.7


@dataclass(frozen=True)
class _TrainingExample:
    """One file's aligned crops, and their embeddings before fine-tuning."""

    sample: LabeledSample
    crop_set: CropSet

    def embed_with(self, extractor: SampleExtractor) -> LabeledSample:
        return extractor.embed_crops(self.sample.person, Path(self.sample.source_path), self.crop_set)


def finetune_pack(
    pack: Pack,
    extractor: SampleExtractor,
    files: list[tuple[str, Path]],
    output_directory: Path,
    loss: Loss,
    step_count: int,
    progress: ProgressCallback,
) -> AdaptationResult:
    """Fine-tune `pack` on up to two thirds of the people in `files`, and write it if it improves on the rest."""
    assert extractor.calibration
    base_calibration, problems = extractor.calibration, list[str]()

    def load_examples(file: tuple[str, Path]) -> list[_TrainingExample]:
        return [
            _TrainingExample(extractor.embed_crops(*file, crop_set), crop_set)
            for crop_set in extractor.extract_crops(*file)
        ]

    examples_per_file = map_inputs(
        load_examples, files, problems, lambda fraction: progress(_READING_PROGRESS_FRACTION * fraction)
    )
    examples_by_path = {example.sample.source_path: example for examples in examples_per_file for example in examples}
    people = group_samples_by_person([example.sample for example in examples_by_path.values()])
    permutation = np.random.default_rng(0).permutation(len(people))
    held_out_count = round(_HELD_OUT_PEOPLE_FRACTION * len(people))
    held_out_people, training_people = (
        [people[index] for index in indices]
        for indices in np.split(permutation, [max(held_out_count, MIN_PEOPLE_TIGHTEN)])
    )
    network = _train_network(pack, extractor.embedder, training_people, examples_by_path, loss, step_count, progress)

    with TemporaryDirectory() as temporary_directory:
        network.save_tuning(tuning_path := Path(temporary_directory, "tuning.npz"))
        digest = compute_sha256(tuning_path)
        tuning_path = tuning_path.rename(tuning_path.with_name(f"{FINETUNED_PREFIX}{digest[:6]}.tuning.npz"))
        tuned_pack = pack.replace_tuning(Weights(file=str(tuning_path), sha256=digest, licence="as the embedder"))
        extractor = replace(extractor, embedder=Embedder(tuned_pack))
        calibration = base_calibration.replace_fields(tuning=digest, projection=None)

        # References keep their original embeddings, like the templates of an existing gallery.
        def reembed_probes(person: PersonSamples) -> PersonSamples:
            return PersonSamples(
                person.reference, [examples_by_path[probe.source_path].embed_with(extractor) for probe in person.probes]
            )

        reembedded_people = list(map_inputs(reembed_probes, held_out_people, [], None))
        result = create_adaptation_result(
            held_out_people,
            validate_folds([held_out_people], [base_calibration]),
            validate_folds([reembedded_people], [calibration]),
        )
        if not result.better:
            return replace(result, problems=problems)
        manifest_path = write_pack(
            tuned_pack,
            _recalibrate_thresholds(result.widened(calibration), training_people, reembedded_people),
            output_directory,
            "adapted",
        )
    return replace(result, manifest=manifest_path, problems=problems)


def _train_network(
    pack: Pack,
    embedder: Embedder,
    people: list[PersonSamples],
    examples_by_path: dict[str, _TrainingExample],
    loss: Loss,
    step_count: int,
    progress: ProgressCallback,
) -> TunableEmbedder:
    """Return a copy of the pack's embedder, trained to map each person's probes to their reference embedding."""
    # The anchors and targets have a row for each reference, followed by rows for its synthetically occluded copies.
    anchor_crops = [examples_by_path[person.reference.source_path].crop_set.crops[0][1] for person in people]
    occlusions = MAJOR_OCCLUSIONS if pack.manifest.embedder.occlusion else ()
    occluded_crops = [
        get_enrollment_occluder(occlusion).apply_to_crop(crop) for occlusion in occlusions for crop in anchor_crops
    ]
    targets = normalize_vectors(np.array([person.reference.embeddings[0] for person in people]))
    anchor_crops = anchor_crops + occluded_crops
    targets = np.vstack([targets, embedder.embed(occluded_crops)]) if occluded_crops else targets
    probe_crops = [
        [crop for probe in person.probes for _, crop in examples_by_path[probe.source_path].crop_set.crops]
        for person in people
    ]
    rng = np.random.default_rng(0)

    def sample_batch() -> tuple[Sequence[Image], Array]:
        probe_rows = rng.integers(len(people), size=BATCH_SIZE - _ANCHORS_PER_BATCH)
        anchor_rows = rng.integers(len(anchor_crops), size=_ANCHORS_PER_BATCH)
        crops = [probe_crops[row][rng.integers(len(probe_crops[row]))] for row in probe_rows] + [
            anchor_crops[row] for row in anchor_rows
        ]
        return [crop[:, :: rng.choice([1, -1])] for crop in crops], np.concatenate([probe_rows, anchor_rows])

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = TunableEmbedder(pack, _LORA_RANK, [crop for _ in range(4) for crop in sample_batch()[0]])
    person_labels = np.arange(len(anchor_crops)) % len(people)
    for step, _ in enumerate(
        train_embedder(network, sample_batch, targets, person_labels, loss, step_count, _LEARNING_RATE), 1
    ):
        progress(_READING_PROGRESS_FRACTION + _TRAINING_PROGRESS_FRACTION * step / step_count)
    return network


def _recalibrate_thresholds(
    calibration: Calibration, training_people: list[PersonSamples], held_out_people: list[PersonSamples]
) -> Calibration:
    """Tighten `calibration` with `held_out_people` as impostors against each other and against `training_people`.

    Training moves this camera's embeddings towards `training_people`, who are likely to be enrolled.
    """
    held_out_samples = [sample for person in held_out_people for sample in (person.template, *person.probes)]
    probes = [replace(probe, camera_id=0) for person in held_out_people for probe in person.probes]
    return tighten_calibration(
        tighten_calibration(calibration, held_out_samples), [*(person.template for person in training_people), *probes]
    )
