"""The steps that all studies share: loading faces, selecting methods and writing the report."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from edgeface import __version__
from edgeface.common.arrays import Image
from edgeface.common.checksum import compute_sha256
from edgeface.common.errors import EdgefaceError, InputError, UsageError, describe_error
from edgeface.common.parallel import ProgressCallback, map_inputs
from edgeface.evaluation.scoring.demographic_groups import DemographicGroups, GroupedRates
from edgeface.evaluation.scoring.report_page import ReportPage, ReportSection, write_report_files
from edgeface.evaluation.scoring.summary_text import describe_problems
from edgeface.evaluation.scoring.table import Table
from edgeface.evaluation.studies.embedding_cache import CachingEmbedder
from edgeface.evaluation.studies.face_extractor import EmbeddedFace, FaceExtractor
from edgeface.evaluation.studies.identification import GallerySearcher
from edgeface.evaluation.studies.image_records import (
    ImageRecord,
    group_records_by_person,
    iter_face_images,
    list_files_by_person,
    locate_person,
    sample_files,
)
from edgeface.evaluation.studies.options import BASELINES, DatasetLimits, StudyConfig, check_minimum
from edgeface.evaluation.studies.scoring_methods import (
    COSINE_METHOD,
    ScoringMethod,
    StudyGallery,
    create_cosine_scorer,
    create_search_method,
)
from edgeface.evaluation.studies.search_metrics import NO_SEARCH_TEXT, SearchMetrics
from edgeface.gallery.calibration_file import load_calibration
from edgeface.inference.devices import use_device
from edgeface.inference.packs import load_pack
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.face import Face

if TYPE_CHECKING:
    from edgeface.evaluation.studies.disguise_evaluator import DisguiseEvaluator

_T = TypeVar("_T")
_MAX_EXPANDED_NO_FACE_FILES = 20  # A longer list of files with no face is initially collapsed.


@dataclass(frozen=True)
class EvaluationResult:
    """The result of a study."""

    metrics: dict[str, Any]  # This is the content of metrics.json.
    problems: list[str]  # There is one message for each input or method that could not be used.
    summary: str  # These are the report's summary paragraphs.
    tables: list[Table]  # These are the report's main tables.


@dataclass(frozen=True)
class StudyReport:
    """The study-specific content of a report."""

    title: str
    setup: str  # This sentence describes what was run.
    metrics: Mapping[str, Any]  # These are merged into metrics.json.
    search_metrics: SearchMetrics | None
    group_sections: list[ReportSection]
    study_sections: list[ReportSection]
    # These are the rates of edgeface's own search in each condition, if the study has several.
    condition_rates: Mapping[str, GroupedRates] = field(default_factory=dict)


class Study:
    """The state of one study run: its models, methods, demographic groups and accumulated problems.

    A method's `progress_weight` parameter is the fraction of the whole job that the call accounts for.
    """

    def __init__(self, name: str, report_directory: Path, config: StudyConfig) -> None:
        """Load and validate what `config` specifies, so that an error is raised before a long run starts."""
        check_minimum(0, seed=config.seed)
        self._name = name
        self._report_directory = report_directory
        self._config = config
        self.seed = config.seed
        self._baselines = self._create_baselines()
        self.demographic_groups = DemographicGroups(Path(config.groups) if config.groups else None)
        self.pack = use_device(load_pack(config.pack, config.models), config.device)
        self._calibration = load_calibration(self.pack) if self.pack.manifest.calibration else None
        self._embedder = CachingEmbedder(self.pack, Path(config.cache) if config.cache else None)
        self.extractor = FaceExtractor(FaceCropper(self.pack), self._embedder)
        self.finder = self.extractor.cropper.finder
        self.problems: list[str] = []
        self._reported_records: list[ImageRecord] = []
        self._content_keys: set[tuple[str, str]] = set()
        self._duplicate_count, self._progress_fraction = 0, 0.0

    def close(self) -> None:
        self._embedder.close()

    def prepare_methods(self, people: Iterable[str], include_search: bool = False) -> list[ScoringMethod]:
        """Check the groups of `people`, create the report directory, and return the methods to run.

        `include_search` adds edgeface's own search, if the pack has a calibration.
        """
        self.demographic_groups.check_coverage(set(people))
        self._report_directory.mkdir(parents=True, exist_ok=True)
        methods = [ScoringMethod(COSINE_METHOD, create_cosine_scorer)]
        if include_search and self._calibration:
            self.extractor = FaceExtractor(self.extractor.cropper, self._embedder, include_occluded=True)
            methods.append(create_search_method(self._calibration))
        _ = self.disguise_evaluator
        return methods + self._baselines

    @cached_property
    def disguise_evaluator(self) -> "DisguiseEvaluator | None":
        """The evaluator that holds the trained Anavrta patch classifier, or None if that baseline is not requested."""
        if not self._config.bare or all(method.name != "anavrta" for method in self._baselines):
            return None
        from edgeface.evaluation.studies.disguise_evaluator import MAX_CLASSIFIER_FACES, DisguiseEvaluator

        files = sample_files(list_files_by_person(Path(self._config.bare), self.problems), 1, self.seed)[
            :MAX_CLASSIFIER_FACES
        ]
        records = [
            person_records[0]
            for person_records in group_records_by_person(self.locate_faces(files, 0, include_in_report=False)).values()
        ]
        faces = self.map_faces(records, lambda _, image, face: self.extractor.extract_gray_crop(image, face), 0)
        return DisguiseEvaluator(list(faces.values()), self.finder.detector.layout, self.seed)

    def deduplicate_files(self, files: Sequence[tuple[str, Path]]) -> list[tuple[str, Path]]:
        """Return `files` without copies of the same person's previous files, which would match trivially as probes."""
        unique_files = []
        for person, path in files:
            try:
                content_key = person, compute_sha256(path)
            except OSError as error:
                self.problems.append(f"{path}: {describe_error(error)}")
                continue
            if content_key in self._content_keys:
                self._duplicate_count += 1
            else:
                self._content_keys.add(content_key)
                unique_files.append((person, path))
        return unique_files

    def locate_faces(
        self, files: Sequence[tuple[str, Path]], progress_weight: float, include_in_report: bool = True
    ) -> list[ImageRecord]:
        """Return the image records of each (person, path) in `files`."""
        records = []
        locate_in_file = partial(
            locate_person,
            cropper=self.extractor.cropper,
            embedder=self._embedder,
            calibration=self._calibration,
            seed=self.seed,
        )
        for file_records, problem in map_inputs(
            lambda file: locate_in_file(*file), files, self.problems, self._create_progress_callback(progress_weight)
        ):
            records += file_records
            self.problems += [problem] if problem else []
        self._reported_records += records if include_in_report else []
        return records

    def map_faces(
        self, records: Iterable[ImageRecord], function: Callable[[ImageRecord, Image, Face], _T], progress_weight: float
    ) -> dict[ImageRecord, _T]:
        """Apply `function` to each of `records` that has a face, and return the results by record."""
        records_by_file = defaultdict(list)
        for record in records:
            records_by_file[record.person, record.path].append(record)

        def process_file(file_records: list[ImageRecord]) -> list[tuple[ImageRecord, _T]]:
            return [
                (record, function(record, image, face))
                for record, image, face in iter_face_images(file_records, self.finder)
            ]

        results = map_inputs(
            process_file, list(records_by_file.values()), self.problems, self._create_progress_callback(progress_weight)
        )
        return dict(pair for pairs in results for pair in pairs)

    def extract_templates(
        self, records: Iterable[ImageRecord], progress_weight: float
    ) -> dict[ImageRecord, EmbeddedFace]:
        """Embed each of `records` that has a face, in the same way as enrolment."""
        return self.map_faces(
            records,
            lambda record, image, face: self.extractor.extract_template(record.person, image, face),
            progress_weight,
        )

    def select_distractors(self, limits: DatasetLimits, people: Iterable[str]) -> list[tuple[str, Path]]:
        """Return the first file of each of the first `limits.max_distractors` distractors who are not in `people`."""
        excluded_people = set(people)
        files_by_person = (
            list_files_by_person(limits.distractors_directory, self.problems) if limits.distractors_directory else {}
        )
        return [(person, paths[0]) for person, paths in files_by_person.items() if person not in excluded_people][
            : limits.max_distractors
        ]

    def measure_search(
        self, gallery: Sequence[ImageRecord], probes: Sequence[ImageRecord], progress_weight: float
    ) -> SearchMetrics | None:
        """Measure edgeface's own search, for a study that compares raw scores. Return None if it cannot be run."""
        if not self._calibration or not probes:
            return None
        extractor = FaceExtractor(self.extractor.cropper, self._embedder, include_occluded=True)
        templates = self.map_faces(
            gallery,
            lambda record, image, face: extractor.extract_template(record.person, image, face),
            progress_weight / 2,
        )
        probe_faces = self.map_faces(
            probes, lambda record, image, face: extractor.extract_probe(record.person, image, face), progress_weight / 2
        )
        people = [record.person for record in probes]
        try:
            searcher = GallerySearcher(
                create_search_method(self._calibration), StudyGallery(list(templates.values())), people
            )
        except InputError:  # The study's own metrics remain valid, and the report states that the search is missing.
            return None
        probe_description = (
            f"pictures of enrolled people, in a gallery of {len({record.person for record in templates}):,}"
        )
        return SearchMetrics.from_outcomes(
            searcher.search_probes(people, [probe_faces.get(record) for record in probes]),
            probe_description,
            self.demographic_groups,
        )

    @contextmanager
    def catch_method_errors(self, method: ScoringMethod, message_context: str = "") -> Iterator[None]:
        """Record an InputError from `method` in `problems`, so that the other methods still run."""
        try:
            yield
        except InputError as error:
            self.problems.append(f"{method.name} was left out{message_context}: {error}")

    def write_report(self, report: StudyReport) -> EvaluationResult:
        """Write `report` and the common sections to report.html and metrics.json, and return the study's result."""
        no_face_paths = sorted({str(record.path) for record in self._reported_records if not record.face})
        multi_face_count = len({record.path for record in self._reported_records if record.face_count > 1})
        file_count = len({record.path for record in self._reported_records})
        problems = list(dict.fromkeys(self.problems))
        detection_text = (
            f"Of {file_count:,} files, {len(no_face_paths):,} showed no face and {multi_face_count:,} showed several."
        )
        detection_text += f" {self._duplicate_count:,} more were copies, and left out." if self._duplicate_count else ""
        metrics = {"study": self._name, "version": __version__, "pack": self.pack.name, "seed": self.seed}
        metrics |= {"search": report.search_metrics, **report.metrics}
        search_metrics, study_sections = report.search_metrics, report.study_sections
        if self.disguise_evaluator:
            metrics["patch_classifier"] = self.disguise_evaluator.metrics
            study_sections = [*study_sections, self.disguise_evaluator.build_section()]
        metrics |= {
            "files": file_count,
            "copies": self._duplicate_count,
            "several_faces": multi_face_count,
            "no_face": no_face_paths,
            "problems": problems,
        }
        metrics = json.loads(json.dumps(metrics, default=asdict))
        detection_sections = [
            ReportSection("Finding the faces", f"{detection_text} Of several, the most central is taken.")
        ]
        if len(no_face_paths) > _MAX_EXPANDED_NO_FACE_FILES:
            detection_sections.append(ReportSection(items=no_face_paths, collapsed_label="The files with no face"))
        elif no_face_paths:
            detection_sections.append(ReportSection(text="No face was found in:", items=no_face_paths))
        setup = f"{report.setup} The pack is {self.pack.name} and the seed {self.seed}."
        problem_impact = "A file that cannot be read is left out, except from a pair, which then counts as not matched."
        summary_paragraphs = (
            search_metrics.build_summary(report.condition_rates) if search_metrics else [NO_SEARCH_TEXT]
        )
        leading_sections = [
            *([search_metrics.build_section(report.condition_rates)] if search_metrics else []),
            *report.group_sections,
        ]
        page = ReportPage(
            report.title,
            summary_paragraphs,
            setup,
            leading_sections + study_sections + detection_sections,
            problems,
            problem_impact,
        )
        write_report_files(page, metrics, self._report_directory)
        tables = [table for section in (*leading_sections, study_sections[0]) for table in section.tables]
        return EvaluationResult(
            metrics,
            problems,
            "\n\n".join([*summary_paragraphs, *describe_problems(problems), f"{setup} {detection_text}"]),
            tables,
        )

    def _create_baselines(self) -> list[ScoringMethod]:
        """Return the methods that `--baseline` requests, with comma-separated lists and `all` expanded."""
        baseline_option, unoccluded_directory = self._config.baselines, self._config.bare
        names = [
            name.strip().lower()
            for name_list in ([baseline_option] if isinstance(baseline_option, str) else baseline_option)
            for name in name_list.split(",")
        ]
        if not names:
            return []
        if not (find_spec("sklearn") and find_spec("pywt")):
            raise EdgefaceError(
                "the baselines need scikit-learn and PyWavelets: install edgeface[lab], the `lab` extra"
            )
        from edgeface.evaluation.studies.baselines import create_baseline
        from edgeface.evaluation.studies.patch_classifier import PatchClassifier

        def get_classifier() -> PatchClassifier:
            assert self.disguise_evaluator
            return self.disguise_evaluator.classifier

        if "anavrta" in names and not unoccluded_directory:
            raise UsageError(
                "--baseline anavrta needs --bare, a directory of other people's unoccluded faces to train on"
            )
        available_names = [name for name in BASELINES if unoccluded_directory or name != "anavrta"]
        names = [expanded_name for name in names for expanded_name in (available_names if name == "all" else [name])]
        return [create_baseline(name, get_classifier) for name in dict.fromkeys(names)]

    def _create_progress_callback(self, progress_weight: float) -> ProgressCallback | None:
        """Return a callback that maps the next step's progress onto the next `progress_weight` of the job."""
        start_fraction, progress = self._progress_fraction, self._config.progress
        self._progress_fraction += progress_weight
        return (lambda step_fraction: progress(start_fraction + progress_weight * step_fraction)) if progress else None
