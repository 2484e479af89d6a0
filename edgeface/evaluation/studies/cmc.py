"""Cumulative match characteristic (CMC) within and across conditions, by the BWCFace protocol (Almadan et al.)."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from edgeface.common.errors import EdgefaceError, UsageError
from edgeface.evaluation.scoring.demographic_groups import GroupedRates
from edgeface.evaluation.scoring.plots import plot_rate_curves
from edgeface.evaluation.scoring.report_page import ReportSection, build_group_sections
from edgeface.evaluation.scoring.table import FNIR_KEY, build_error_columns, build_rate_table
from edgeface.evaluation.studies import identification
from edgeface.evaluation.studies.identification import (
    IDENTIFICATION_COLUMNS,
    GallerySearcher,
    SearchOutcomes,
    compute_identification_rates,
)
from edgeface.evaluation.studies.image_records import (
    FilesByPerson,
    ImageRecord,
    group_records_by_person,
    list_files_by_person,
    sample_files,
    split_records,
)
from edgeface.evaluation.studies.options import DatasetLimits
from edgeface.evaluation.studies.scoring_methods import COSINE_METHOD, SEARCH_METHOD, StudyGallery
from edgeface.evaluation.studies.search_metrics import SearchMetrics
from edgeface.evaluation.studies.study import EvaluationResult, Study, StudyReport
from edgeface.recognition.gallery_index import MAX_RANK
from edgeface.storage.validation import normalize_name

MAX_CONDITIONS = 12
_MAX_CURVE_RANK = 20


@dataclass(frozen=True)
class IdentificationResult:
    """One method's results in one comparison."""

    rates: GroupedRates
    curve: list[float]  # Element i is the fraction of probes whose mate is within rank i + 1.


@dataclass(frozen=True)
class ConditionComparison:
    """The results of searching one condition's gallery with one condition's probes.

    `gallery` and `probes` are condition names. The field names are keys of metrics.json.
    """

    gallery: str
    probes: str
    people: int  # This counts the enrolled people, including distractors.
    gallery_images: int
    probe_images: int
    probes_of_people_not_enrolled: int  # These probes are excluded from the results.
    probes_from_a_gallery_clip: int
    methods: dict[str, IdentificationResult]

    @property
    def name(self) -> str:
        return f"{self.gallery} → {self.probes}"


def run_cmc(study: Study, directories: Sequence[Path], limits: DatasetLimits, fpir: float) -> EvaluationResult:
    """Search each condition's gallery with each condition's probes, and write the report."""
    gallery_size, probes_per_person = limits.gallery_size, limits.probes_per_person
    conditions = _list_condition_files(directories, study.problems)
    people = {person for files_by_person in conditions.values() for person in files_by_person}
    distractor_files = study.select_distractors(limits, people)
    if len(people) + len(distractor_files) < 2:
        raise EdgefaceError(f"{directories[0]}: a search needs at least two people, each in their own directory")
    methods = study.prepare_methods(people, include_search=True)

    files_by_condition = {
        name: sample_files(files_by_person, gallery_size + probes_per_person, study.seed)
        for name, files_by_person in conditions.items()
    }
    progress_per_file = 1 / (len(distractor_files) + sum(map(len, files_by_condition.values())))
    distractor_records = group_records_by_person(
        study.locate_faces(distractor_files, 0.3 * progress_per_file * len(distractor_files))
    )
    distractors = list(
        study.extract_templates(
            [records[0] for records in distractor_records.values()], 0.7 * progress_per_file * len(distractor_files)
        ).values()
    )
    records_by_condition = {
        name: group_records_by_person(
            study.locate_faces(study.deduplicate_files(files), 0.3 * progress_per_file * len(files))
        )
        for name, files in files_by_condition.items()
    }

    outcomes_by_method: dict[str, list[SearchOutcomes]] = defaultdict(list)  # These are pooled over all comparisons.
    comparisons = []
    progress_per_gallery = 0.7 * (1 - progress_per_file * len(distractor_files)) / len(records_by_condition)
    for gallery_condition, gallery_records in records_by_condition.items():
        splits = {person: split_records(records, gallery_size) for person, records in gallery_records.items()}
        templates = study.extract_templates(
            [record for records, _ in splits.values() for record in records], progress_per_gallery / 2
        )
        if not templates:
            study.problems.append(f"{gallery_condition}: no face was found to enrol")
            continue
        gallery, searchers = StudyGallery([*templates.values(), *distractors], use_mean_pooling=True), []
        for method in methods:
            with study.catch_method_errors(method, f" for the gallery of {gallery_condition}"):
                searchers.append(GallerySearcher(method, gallery, gallery_records))
        if study.disguise_evaluator:
            study.disguise_evaluator.measure_condition(gallery_condition, templates.values())
        for probe_condition, condition_records in records_by_condition.items():
            available_records = (
                {person: records for person, (_, records) in splits.items()}
                if probe_condition == gallery_condition
                else condition_records
            )
            probes = [
                record
                for person, records in available_records.items()
                if person in gallery_records
                for record in records[:probes_per_person]
            ]
            unenrolled_probe_count = sum(
                len(records[:probes_per_person])
                for person, records in available_records.items()
                if person not in gallery_records
            )
            gallery_paths = {record.path for record in templates}
            counts = (
                len(gallery.people),
                len(gallery.faces),
                len(probes),
                unenrolled_probe_count,
                sum(record.path in gallery_paths for record in probes),
            )
            outcomes_by_searcher = _run_searchers(
                study, searchers, probes, progress_per_gallery / 2 / len(records_by_condition)
            )
            results = {}
            for searcher, outcomes in outcomes_by_searcher.items():
                outcomes_by_method[searcher.name].append(outcomes)
                ranks = range(
                    1, min(len(gallery.people), MAX_RANK if searcher.name == SEARCH_METHOD else _MAX_CURVE_RANK) + 1
                )
                curve = [float((outcomes.ranks <= rank).mean()) for rank in ranks]
                results[searcher.name] = IdentificationResult(
                    searcher.compute_rates(outcomes, study.demographic_groups, fpir), curve
                )
            comparisons.append(ConditionComparison(gallery_condition, probe_condition, *counts, results))
    if not any(comparison.methods for comparison in comparisons):
        raise EdgefaceError(
            study.problems[-1]
            if not comparisons
            else f"no image is left for a probe: nobody has more than {gallery_size}, or is in two conditions; "
            "lower --gallery-size"
        )

    parameters = {
        "gallery_size": gallery_size,
        "probes": probes_per_person,
        "distractors": len(distractors),
        "fpir": fpir,
    }
    setup = (
        f"{len(people):,} people and {len(distractors):,} distractors; up to {gallery_size} gallery images "
        f"and {probes_per_person} probes a person."
    )
    search_rates = {
        comparison.name: comparison.methods[SEARCH_METHOD].rates
        for comparison in comparisons
        if SEARCH_METHOD in comparison.methods
    }
    probe_description = "pictures of enrolled people" + (
        f", over {len(search_rates)} pairings of conditions" if len(search_rates) > 1 else ""
    )
    search_metrics = (
        SearchMetrics.from_outcomes(
            SearchOutcomes.concatenate(outcomes_by_method[SEARCH_METHOD]),
            probe_description,
            study.demographic_groups,
            fpir,
        )
        if search_rates
        else None
    )
    rates = (
        search_metrics.rates
        if search_metrics
        else compute_identification_rates(
            SearchOutcomes.concatenate(outcomes_by_method[COSINE_METHOD]), study.demographic_groups, None
        )
    )
    text = "The pairings are pooled; metrics.json has each one, and each method."
    group_sections = build_group_sections(
        rates.groups, build_error_columns(fpir) | {"rank_1": "Rank 1, at any score"}, text
    )
    title, metrics = "Identification within and across conditions", {**parameters, "comparisons": comparisons}
    return study.write_report(
        StudyReport(title, setup, metrics, search_metrics, group_sections, _build_sections(comparisons), search_rates)
    )


def _list_condition_files(directories: Sequence[Path], problems: list[str]) -> dict[str, FilesByPerson]:
    """Return the files of each condition.

    Each of `directories` is one condition, unless there is only one and its layout is <condition>/<person>/<file>.
    """
    conditions = {
        normalize_name(directory.resolve().name): list_files_by_person(directory, problems) for directory in directories
    }
    if len(conditions) < len(directories) or len({directory.resolve() for directory in directories}) < len(directories):
        raise UsageError("each folder names a condition, so no two may have one name")
    files = [(name, path) for name, paths in next(iter(conditions.values())).items() for path in paths]
    is_nested = [len(path.relative_to(directories[0]).parts) > 2 for _, path in files]
    if len(directories) == 1 and all(is_nested):
        nested_conditions: dict[str, FilesByPerson] = defaultdict(lambda: defaultdict(list))
        for name, path in files:
            nested_conditions[name][normalize_name(path.relative_to(directories[0]).parts[1])].append(path)
        conditions = {name: dict(files_by_person) for name, files_by_person in nested_conditions.items()}
    elif len(directories) == 1 and any(is_nested):
        # Treating condition names as people would give plausible but meaningless metrics.
        outlier_path = files[is_nested.index(sum(is_nested) < len(is_nested) / 2)][1]
        raise EdgefaceError(f"{outlier_path}: the files must all be in <person>/, or all in <condition>/<person>/")
    if len(conditions) > MAX_CONDITIONS:
        raise EdgefaceError(
            f"{len(conditions)} conditions are more than the {MAX_CONDITIONS} that can be compared; "
            "the layout is <condition>/<person>/<file> or <person>/<file>"
        )
    return conditions


def _run_searchers(
    study: Study, searchers: list[GallerySearcher], records: list[ImageRecord], progress_weight: float
) -> dict[GallerySearcher, SearchOutcomes]:
    """Return the outcomes of each of `searchers` with `records` as probes. The result is empty if `records` is."""
    faces = study.map_faces(
        records, lambda record, image, face: study.extractor.extract_probe(record.person, image, face), progress_weight
    )
    people, probes = [record.person for record in records], [faces.get(record) for record in records]
    return {searcher: searcher.search_probes(people, probes) for searcher in searchers if records}


def _build_sections(comparisons: list[ConditionComparison]) -> list[ReportSection]:
    scored_comparisons = [comparison for comparison in comparisons if comparison.methods]
    notes = [identification.METHODS_TEXT, "Cosines are averaged over a person's gallery images."]
    notes += [
        f"{comparison.name} has no image left over to be a probe."
        for comparison in comparisons
        if not comparison.methods
    ]
    if same_clip_count := sum(comparison.probes_from_a_gallery_clip for comparison in scored_comparisons):
        notes.append(
            f"{same_clip_count:,} probes are from the same clip as their gallery images, which flatters the rates."
        )
    tables = [
        build_rate_table(
            f"Gallery {comparison.gallery}, probes {comparison.probes}: {comparison.people:,} people enrolled",
            {name: result.rates.overall for name, result in comparison.methods.items()},
            IDENTIFICATION_COLUMNS,
        )
        for comparison in scored_comparisons
    ]
    text = "Each is named gallery → probes. A rank ignores the threshold; the dashed line is what passes it."
    plots = {comparison.name: _plot_cmc(comparison.methods) for comparison in scored_comparisons}
    return [ReportSection("Ranks, by method", " ".join(notes), tables), ReportSection("CMC curves", text, plots=plots)]


def _plot_cmc(results: Mapping[str, IdentificationResult]) -> Figure:
    curves = {name: (range(1, len(result.curve) + 1), result.curve) for name, result in results.items()}
    fnir = results[SEARCH_METHOD].rates.overall[FNIR_KEY].value if SEARCH_METHOD in results else None
    hit_rate = None if fnir is None else 1 - fnir
    return plot_rate_curves(curves, "Rank", "Probes within that rank", x_is_rank=True, default_hit_rate=hit_rate)
