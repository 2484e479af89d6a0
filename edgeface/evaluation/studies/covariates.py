"""The effect of sunglasses, masks, blur, low resolution and low light on one-to-many search, following Tian et al."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.common.errors import UsageError
from edgeface.evaluation.fitting.labeled_samples import create_keyed_rng
from edgeface.evaluation.scoring.demographic_groups import DemographicGroups, GroupedRates
from edgeface.evaluation.scoring.plots import plot_rate_intervals, plot_ridgelines
from edgeface.evaluation.scoring.report_page import ReportSection, build_group_sections
from edgeface.evaluation.scoring.score_statistics import compute_d_prime, compute_wasserstein_distance
from edgeface.evaluation.scoring.table import Table, build_error_columns, build_rate_table, format_number_cell
from edgeface.evaluation.studies import identification
from edgeface.evaluation.studies.dataset_split import split_dataset
from edgeface.evaluation.studies.degradation import (
    BLUR_SIGMA,
    FACE_SIDE,
    LOW_RESOLUTION_FACE_SIDE,
    degrade_scene,
    extract_scene,
)
from edgeface.evaluation.studies.face_extractor import EmbeddedFace
from edgeface.evaluation.studies.identification import (
    IDENTIFICATION_COLUMNS,
    GallerySearcher,
    SearchOutcomes,
    compute_identification_rates,
)
from edgeface.evaluation.studies.image_records import ImageRecord, select_central_face
from edgeface.evaluation.studies.options import COVARIATES, DatasetLimits
from edgeface.evaluation.studies.scoring_methods import COSINE_METHOD, SEARCH_METHOD, StudyGallery
from edgeface.evaluation.studies.search_metrics import SearchMetrics
from edgeface.evaluation.studies.study import EvaluationResult, Study, StudyReport
from edgeface.vision.face import Face

CLEAN_CONDITION = "clean"
_BIN_COUNT = 50
_MAX_CENTER_DISTANCE = 0.2  # A face further than this fraction of the scene's side from its centre is a bystander.


@dataclass(frozen=True)
class ScoreDistribution:
    """The histogram and moments of one kind of score, over the probes in which a face was detected."""

    mean: float | None
    deviation: float | None
    d_prime: float | None  # This is positive if clean probes score higher.
    edges: list[float]  # The bin edges are the same in every condition.
    counts: list[int]


@dataclass(frozen=True)
class ConditionScores:
    """The score distributions of one method in one condition."""

    mated: ScoreDistribution
    non_mated: ScoreDistribution
    difference: ScoreDistribution  # This is mated minus non-mated. A negative value is a false identification.
    wasserstein_shift: float | None  # This is the distance between `difference` and that of the clean probes.


@dataclass(frozen=True)
class ConditionResult:
    """The results of one method in one condition. The field names are keys of metrics.json."""

    rates: GroupedRates
    no_face: int
    scores: ConditionScores | None  # This is None for edgeface's own search, which returns FPIRs instead of scores.


def parse_conditions(arguments: Sequence[str]) -> list[str]:
    """Return the clean condition, then those in `arguments`. The default is each covariate and each pair of them."""
    names = [CLEAN_CONDITION]
    for argument in arguments or [
        "+".join(combination) for count in (1, 2) for combination in combinations(COVARIATES, count)
    ]:
        for condition in argument.split(","):
            covariates = {token.strip().lower() for token in condition.split("+")} - {CLEAN_CONDITION}
            if not covariates <= set(COVARIATES):
                raise UsageError(f"--condition {condition}: join any of {', '.join(COVARIATES)} with +")
            names.append("+".join(covariate for covariate in COVARIATES if covariate in covariates) or CLEAN_CONDITION)
    return list(dict.fromkeys(names))


def run_covariates(
    study: Study, faces_directory: Path, limits: DatasetLimits, conditions: list[str], fpir: float
) -> EvaluationResult:
    """Search a clean gallery with the probes degraded by each of `conditions`, and write the report."""
    split = split_dataset(study, faces_directory, limits, include_search=True, progress_weight=0.1)
    gallery = StudyGallery(list(study.extract_templates(split.gallery, 0.2).values()))
    layout = study.finder.detector.layout

    def extract_degraded_probes(record: ImageRecord, image: Image, face: Face) -> dict[str, EmbeddedFace]:
        """Return the probe for each condition. Detection is repeated, because a covariate also affects the detector."""
        scene = extract_scene(image, face, layout)
        probe_by_condition = {}
        seed = int(create_keyed_rng(study.seed, record.key).integers(2**32))
        for condition in conditions:
            degraded_image = degrade_scene(*scene, layout, condition.split("+"), seed)
            detection = select_central_face(study.finder.detect_in_photo(degraded_image), degraded_image)
            if detection and np.hypot(*(detection.center - len(degraded_image) / 2)) < _MAX_CENTER_DISTANCE * len(
                degraded_image
            ):
                probe_by_condition[condition] = study.extractor.extract_probe(record.person, degraded_image, detection)
        return probe_by_condition

    probes_by_record = study.map_faces(split.probes, extract_degraded_probes, 0.7)
    people = [record.person for record in split.probes]
    probes_by_condition = {
        name: [probes_by_record.get(record, {}).get(name) for record in split.probes] for name in conditions
    }
    results, outcomes_by_method = {}, {}
    for method in split.methods:
        with study.catch_method_errors(method):
            searcher = GallerySearcher(method, gallery, people)
            outcomes_by_condition = outcomes_by_method[method.name] = {
                name: searcher.search_probes(people, probes) for name, probes in probes_by_condition.items()
            }
            scores = {} if method.name == SEARCH_METHOD else compare_scores(outcomes_by_condition)
            results[method.name] = {
                name: ConditionResult(
                    searcher.compute_rates(outcomes, study.demographic_groups, fpir),
                    probes_by_condition[name].count(None),
                    scores.get(name),
                )
                for name, outcomes in outcomes_by_condition.items()
            }
    if study.disguise_evaluator:
        for name in (name for name in conditions if "+" not in name):
            study.disguise_evaluator.measure_condition(name, probes_by_condition[name])
    metrics = {**split.counts, "fpir": fpir, "methods": results}
    search_rates = {name: result.rates for name, result in results.get(SEARCH_METHOD, {}).items()}
    probe_description = "clean pictures of enrolled people"
    search_metrics = (
        SearchMetrics.from_outcomes(
            outcomes_by_method[SEARCH_METHOD][CLEAN_CONDITION], probe_description, study.demographic_groups, fpir
        )
        if search_rates
        else None
    )
    group_sections = _build_demographic_sections(
        outcomes_by_method[SEARCH_METHOD if search_rates else COSINE_METHOD],
        study.demographic_groups,
        fpir if search_rates else None,
    )
    title = "Covariates of a one-to-many search"
    return study.write_report(
        StudyReport(
            title, split.summary, metrics, search_metrics, group_sections, _build_sections(results), search_rates
        )
    )


def _build_demographic_sections(
    outcomes_by_condition: Mapping[str, SearchOutcomes], demographic_groups: DemographicGroups, fpir: float | None
) -> list[ReportSection]:
    """Return the section with one method's rates per group, for clean probes and for all degraded probes pooled."""
    columns = build_error_columns(fpir) if fpir else {"rank_1": "Rank 1"}
    rates = compute_identification_rates(outcomes_by_condition[CLEAN_CONDITION], demographic_groups, fpir).groups
    if degraded_outcomes := [outcomes for name, outcomes in outcomes_by_condition.items() if name != CLEAN_CONDITION]:
        for name, group_rates in compute_identification_rates(
            SearchOutcomes.concatenate(degraded_outcomes), demographic_groups, fpir
        ).groups.items():
            rates[name] |= {f"{key}_altered": estimate for key, estimate in group_rates.items()}
        columns |= {f"{key}_altered": f"{heading}, altered" for key, heading in list(columns.items())[:2]}
    text = "Probes are clean, except under “altered”, which pools the other conditions; metrics.json has each one."
    return build_group_sections(rates, columns, text)


def compare_scores(outcomes_by_condition: Mapping[str, SearchOutcomes]) -> dict[str, ConditionScores]:
    """Return each condition's score distributions, compared with those of the clean condition."""
    scores_by_condition = {}
    for name, outcomes in outcomes_by_condition.items():
        is_scored = np.isfinite(outcomes.mated_scores) & np.isfinite(outcomes.non_mated_scores)
        scores_by_condition[name] = (
            outcomes.mated_scores[is_scored],
            outcomes.non_mated_scores[is_scored],
            outcomes.mated_scores[is_scored] - outcomes.non_mated_scores[is_scored],
        )
    score_edges = np.histogram_bin_edges(
        np.concatenate([scores for score_arrays in scores_by_condition.values() for scores in score_arrays[:2]]),
        _BIN_COUNT,
    )
    difference_edges = np.histogram_bin_edges(
        np.concatenate([score_arrays[2] for score_arrays in scores_by_condition.values()]), _BIN_COUNT
    )

    def compute_distribution(scores: Array, clean_scores: Array, bin_edges: Array) -> ScoreDistribution:
        mean, std = (float(scores.mean()), float(scores.std())) if len(scores) else (None, None)
        counts = np.histogram(scores, bin_edges)[0].tolist()
        return ScoreDistribution(mean, std, compute_d_prime(clean_scores, scores), bin_edges.tolist(), counts)

    def compare_with_clean(score_arrays: tuple[Array, Array, Array]) -> ConditionScores:
        mated, non_mated, difference = map(
            compute_distribution,
            score_arrays,
            scores_by_condition[CLEAN_CONDITION],
            (score_edges, score_edges, difference_edges),
        )
        return ConditionScores(
            mated,
            non_mated,
            difference,
            compute_wasserstein_distance(scores_by_condition[CLEAN_CONDITION][2], score_arrays[2]),
        )

    return {name: compare_with_clean(score_arrays) for name, score_arrays in scores_by_condition.items()}


def _build_sections(results: Mapping[str, Mapping[str, ConditionResult]]) -> list[ReportSection]:
    """Return the rank section and each method's score section. `results` is keyed by method, then by condition."""
    conditions = list(next(iter(results.values())))
    columns = {key: IDENTIFICATION_COLUMNS[key] for key in ("rank_1", "false_identifications", "missed_at_1%_fpir")}
    tables = [
        build_rate_table(method, {name: result.rates.overall for name, result in method_results.items()}, columns)
        for method, method_results in results.items()
    ]
    rank_1_rates = {
        method: [result.rates.overall["rank_1"] for result in method_results.values()]
        for method, method_results in results.items()
    }
    plots = {"Rank 1, at any score": plot_rate_intervals(conditions, rank_1_rates, "Share of the probes")}
    text = (
        f"{identification.METHODS_TEXT} Blur is a Gaussian of sigma {BLUR_SIGMA} on an aligned face of {FACE_SIDE} "
        f"pixels, and lowres shrinks that face to {LOW_RESOLUTION_FACE_SIDE}. Sunglasses and masks are drawn."
    )
    return [
        ReportSection("Ranks, by method", text, tables, plots),
        *(
            _build_score_section(method, method_results)
            for method, method_results in results.items()
            if method != SEARCH_METHOD
        ),
    ]


def _build_score_section(method: str, results: Mapping[str, ConditionResult]) -> ReportSection:
    scores_by_condition, rows = {name: result.scores for name, result in results.items() if result.scores}, []
    for name, scores in scores_by_condition.items():
        values = (
            scores.mated.mean,
            scores.non_mated.mean,
            scores.mated.d_prime,
            scores.non_mated.d_prime,
            scores.wasserstein_shift,
        )
        rows.append(
            (
                name,
                [
                    format_number_cell(results[name].no_face, "d"),
                    *(format_number_cell(value, ".3f") for value in values),
                ],
            )
        )
    headings = [
        "No face found",
        "Mated mean",
        "Non-mated mean",
        "Mated d-prime",
        "Non-mated d-prime",
        "Wasserstein shift",
    ]
    score_histograms = {
        "Mated": [scores.mated.counts for scores in scores_by_condition.values()],
        "Non-mated": [scores.non_mated.counts for scores in scores_by_condition.values()],
    }
    difference_histograms = {
        "Mated minus non-mated": [scores.difference.counts for scores in scores_by_condition.values()]
    }
    return ReportSection(
        f"Scores: {method}",
        "The mated score is a probe's best against its own person, and the non-mated its best against anyone else. "
        "Each d-prime is from clean probes, as is the shift of mated minus non-mated. Below zero, another is first.",
        [Table("", headings, rows)],
        {
            "Rank-one scores": plot_ridgelines(
                list(scores_by_condition), scores_by_condition[CLEAN_CONDITION].mated.edges, score_histograms, "Score"
            ),
            "The lead over everyone else": plot_ridgelines(
                list(scores_by_condition),
                scores_by_condition[CLEAN_CONDITION].difference.edges,
                difference_histograms,
                "Difference",
            ),
        },
    )
