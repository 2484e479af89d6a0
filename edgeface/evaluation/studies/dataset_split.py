"""The split of one directory of people into a gallery and the probes that a study perturbs."""

from dataclasses import dataclass
from pathlib import Path

from edgeface.common.errors import EdgefaceError
from edgeface.evaluation.fitting.labeled_samples import create_keyed_rng
from edgeface.evaluation.studies.image_records import (
    ImageRecord,
    group_records_by_person,
    list_files_by_person,
    sample_files,
    split_records,
)
from edgeface.evaluation.studies.options import DatasetLimits
from edgeface.evaluation.studies.scoring_methods import ScoringMethod
from edgeface.evaluation.studies.study import Study
from edgeface.media.file_discovery import CLIP_SUFFIXES


@dataclass(frozen=True)
class DatasetSplit:
    """A study's gallery and probes, and the methods to run on them."""

    methods: list[ScoringMethod]
    gallery: list[ImageRecord]
    probes: list[ImageRecord]

    @property
    def counts(self) -> dict[str, int]:
        gallery_paths = {record.path for record in self.gallery}
        return {
            "people": len({record.person for record in self.gallery}),
            "gallery_images": len(self.gallery),
            "probe_people": len({record.person for record in self.probes}),
            "probe_images": len(self.probes),
            "probes_from_a_gallery_clip": sum(record.path in gallery_paths for record in self.probes),
        }

    @property
    def summary(self) -> str:
        text = "{probe_images:,} probes of {probe_people:,} people; {people:,} enrolled with {gallery_images:,} images."
        if self.counts["probes_from_a_gallery_clip"]:
            text += " {probes_from_a_gallery_clip:,} are from the same clip as their gallery, which flatters the rates."
        return text.format(**self.counts)


def split_dataset(
    study: Study, faces_directory: Path, limits: DatasetLimits, include_search: bool, progress_weight: float
) -> DatasetSplit:
    """Select the people to search for in `faces_directory`, and split everyone's images into gallery and probes.

    `progress_weight` is the fraction of the whole job that this step accounts for.
    """
    files_by_person = list_files_by_person(faces_directory, study.problems)
    distractor_files = study.select_distractors(limits, files_by_person)
    eligible_people = [
        name for name, paths in files_by_person.items() if len(paths) > 1 or paths[0].suffix.lower() in CLIP_SUFFIXES
    ]
    if not eligible_people or len(files_by_person) + len(distractor_files) < 2:
        raise EdgefaceError(
            f"{faces_directory}: it needs <person>/ directories of at least two people, one with two photos or a clip"
        )
    probe_people = set(
        sorted(eligible_people, key=lambda person: create_keyed_rng(study.seed, f"chosen {person}").random())[
            : limits.max_probe_people
        ]
    )
    methods = study.prepare_methods(probe_people, include_search)

    files = []
    for person, paths in files_by_person.items():
        files += sample_files(
            {person: paths}, limits.gallery_size + limits.probes_per_person * (person in probe_people), study.seed
        )
    gallery, probes = list[ImageRecord](), list[ImageRecord]()
    for person, records in group_records_by_person(
        study.locate_faces(study.deduplicate_files(files) + distractor_files, progress_weight)
    ).items():
        probe_records, remaining_records = split_records(
            records, min(limits.probes_per_person, len(records) - 1) if person in probe_people else 0
        )
        probes += probe_records
        gallery += remaining_records[: limits.gallery_size if person in files_by_person else 1]
    if not any(record.face for record in probes) or len({record.person for record in gallery if record.face}) < 2:
        raise EdgefaceError(
            f"{faces_directory}: too few faces were found" + "".join(f"; {problem}" for problem in study.problems[:1])
        )
    return DatasetSplit(methods, gallery, probes)
