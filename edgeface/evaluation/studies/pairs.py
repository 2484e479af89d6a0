"""One-to-one verification, by the LFW protocol."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edgeface.common.arrays import Array
from edgeface.common.errors import EdgefaceError
from edgeface.evaluation.scoring.confidence_intervals import (
    Estimate,
    compute_required_trials,
    estimate_clustered_proportion,
    estimate_proportion,
)
from edgeface.evaluation.scoring.demographic_groups import DemographicGroups, GroupedRates
from edgeface.evaluation.scoring.plots import plot_rate_curves
from edgeface.evaluation.scoring.report_page import ReportSection, build_group_sections
from edgeface.evaluation.scoring.score_statistics import NO_SCORE, compute_roc, compute_threshold, cross_validate_pairs
from edgeface.evaluation.scoring.table import FNIR_KEY, FPIR_KEY, build_error_columns, build_rate_table
from edgeface.evaluation.studies.face_extractor import EmbeddedFace
from edgeface.evaluation.studies.image_records import ImageRecord, group_records_by_person, list_files_by_person
from edgeface.evaluation.studies.pairs_file import PhotoId, PhotoPair, read_pairs
from edgeface.evaluation.studies.scoring_methods import COSINE_METHOD, ScoringMethod, StudyGallery
from edgeface.evaluation.studies.search_metrics import SearchMetrics
from edgeface.evaluation.studies.study import EvaluationResult, Study, StudyReport
from edgeface.storage.validation import normalize_name

FALSE_ACCEPT_RATES = {"0.1%": 0.001, "1%": 0.01, "10%": 0.1}
_MAX_TRAINING_PHOTOS = 1500
_PAIR_BATCH_SIZE = 600  # This is the size of one LFW fold.


@dataclass(frozen=True)
class VerificationResult:
    """One method's results on the pairs. The field names are keys of metrics.json."""

    rates: GroupedRates
    fold_accuracies: list[float]
    standard_error: float  # This is the standard error of the mean of `fold_accuracies`.
    roc: dict[str, list[float]]


def run_pairs(study: Study, faces_directory: Path, pairs_path: Path) -> EvaluationResult:
    """Verify the pairs that are listed in the file `pairs_path`, and write the report."""
    pairs = read_pairs(pairs_path)
    path_by_photo = _resolve_photo_paths(pairs, faces_directory, study.problems)
    methods = study.prepare_methods(person for person, _ in path_by_photo)
    best_record_by_path: dict[Path, ImageRecord] = {}
    for record in sorted(
        study.locate_faces([(photo_id[0], path) for photo_id, path in path_by_photo.items()], 0.3),
        key=lambda record: record.quality,
    ):
        best_record_by_path[record.path] = record
    face_by_path = {
        record.path: face for record, face in study.extract_templates(best_record_by_path.values(), 0.4).items()
    }
    face_by_photo = {photo_id: face_by_path[path] for photo_id, path in path_by_photo.items() if path in face_by_path}
    if not (scored_pair_count := sum(pair.first in face_by_photo and pair.second in face_by_photo for pair in pairs)):
        raise EdgefaceError(
            f"{faces_directory}: no pair has a face in both photos"
            + "".join(f"; {problem}" for problem in study.problems[:1])
        )

    results = {}
    for method in methods:
        with study.catch_method_errors(method):
            results[method.name] = compute_verification_result(
                _score_pairs(method, pairs, face_by_photo), pairs, study.demographic_groups
            )
    fold_count, genuine_count = len({pair.fold for pair in pairs}), sum(pair.is_genuine for pair in pairs)
    summary_metrics = {
        "accuracy": results[COSINE_METHOD].rates.overall["accuracy"].value,
        "pairs": len(pairs),
        "folds": fold_count,
    }
    summary_metrics |= {"genuine_pairs": genuine_count, "pairs_without_a_face": len(pairs) - scored_pair_count}
    setup = (
        f"{len(pairs):,} pairs in {fold_count} folds, {genuine_count:,} of them of one person; "
        f"{len(pairs) - scored_pair_count:,} lack a face or a file, and count as not matched."
    )
    # For edgeface's own search, each person's first face is enrolled, and their other files are probes.
    records_per_person = group_records_by_person(
        sorted(best_record_by_path.values(), key=lambda record: (not record.face, record.path))
    ).values()
    enrollable_records = [records for records in records_per_person if records[0].face]
    probes = [record for records in enrollable_records for record in records[1:]]
    search_metrics = study.measure_search([records[0] for records in enrollable_records], probes, 0.3)
    group_sections = _build_demographic_sections(search_metrics, results[COSINE_METHOD])
    metrics = {**summary_metrics, "methods": results}
    return study.write_report(
        StudyReport("Verification of pairs", setup, metrics, search_metrics, group_sections, _build_sections(results))
    )


def compute_verification_result(
    scores: Array, pairs: list[PhotoPair], demographic_groups: DemographicGroups
) -> VerificationResult:
    """Return the cross-validated accuracy, accept rates and ROC, given one of `scores` for each of `pairs`."""
    is_genuine, folds = np.array([pair.is_genuine for pair in pairs]), np.array([pair.fold for pair in pairs])
    first_people, second_people = [pair.first[0] for pair in pairs], [pair.second[0] for pair in pairs]
    is_correct, person_labels = cross_validate_pairs(scores, is_genuine, folds), np.array(first_people)
    accept_masks = {
        name: scores > compute_threshold(scores[~is_genuine], rate) for name, rate in FALSE_ACCEPT_RATES.items()
    }

    def compute_subset_rates(subset_mask: Array) -> dict[str, Estimate]:
        rates = {"accuracy": estimate_clustered_proportion(is_correct[subset_mask], person_labels[subset_mask])}
        for kind, kind_mask in (("genuine", subset_mask & is_genuine), ("false", subset_mask & ~is_genuine)):
            rates |= {
                f"{kind}_accepts_at_{name}": estimate_clustered_proportion(
                    is_accepted[kind_mask], person_labels[kind_mask]
                )
                for name, is_accepted in accept_masks.items()
            }
        return rates

    # A pair counts for a demographic group only if both people are members.
    second_masks = demographic_groups.compute_member_masks(second_people)
    group_rates = {
        name: compute_subset_rates(first_mask & second_masks.get(name, False))
        for name, first_mask in demographic_groups.compute_member_masks(first_people).items()
    }
    fold_accuracies = [float(is_correct[folds == fold].mean()) for fold in np.unique(folds)]
    false_accepts, genuine_accepts = compute_roc(scores[is_genuine], scores[~is_genuine])
    is_corner = np.append(np.diff(genuine_accepts, prepend=-1)[:-1] > 0, True)
    impostor_count = (scores[~is_genuine] > NO_SCORE).sum()
    unmeasurable_rates = [
        name for name, rate in FALSE_ACCEPT_RATES.items() if impostor_count < compute_required_trials(rate)
    ]
    withheld_keys = [f"{kind}_accepts_at_{name}" for kind in ("genuine", "false") for name in unmeasurable_rates]
    return VerificationResult(
        GroupedRates(compute_subset_rates(np.ones_like(is_genuine)), group_rates).withhold_rates(withheld_keys),
        fold_accuracies,
        float(np.std(fold_accuracies, ddof=1) / np.sqrt(len(fold_accuracies))),
        {"false_accepts": false_accepts[is_corner].tolist(), "genuine_accepts": genuine_accepts[is_corner].tolist()},
    )


def _resolve_photo_paths(pairs: list[PhotoPair], faces_directory: Path, problems: list[str]) -> dict[PhotoId, Path]:
    """Return the path of each photo in `pairs` that exists, and append the missing ones to `problems`."""
    files_by_person, path_by_photo, missing_paths = list_files_by_person(faces_directory, problems), {}, []
    path_by_stem = {
        (person, normalize_name(path.stem)): path for person, paths in files_by_person.items() for path in paths[::-1]
    }
    for person, photo_number in sorted({photo_id for pair in pairs for photo_id in (pair.first, pair.second)}):
        stem = f"{person}_{photo_number:04}"
        if path := path_by_stem.get((person, stem)):
            path_by_photo[person, photo_number] = path
        else:
            missing_paths.append(f"{faces_directory}/{person}/{stem}.jpg")
    if len(missing_paths) > len(path_by_photo):  # If most photos are missing, `faces_directory` is probably wrong.
        raise EdgefaceError(
            f"{faces_directory}: {len(missing_paths):,} of the pairs' photos are not there, such as {missing_paths[0]}"
        )
    problems += [f"{path}: no such file" for path in missing_paths]
    return path_by_photo


def _score_pairs(method: ScoringMethod, pairs: list[PhotoPair], faces: Mapping[PhotoId, EmbeddedFace]) -> Array:
    """Return a score for each of `pairs`, or NO_SCORE if a face is missing.

    Within a fold, each first photo is enrolled as a separate identity, and the second photos are the probes.
    """
    scores = np.full(len(pairs), NO_SCORE)
    for fold in {pair.fold for pair in pairs}:
        fold_pairs = {
            index: pair
            for index, pair in enumerate(pairs)
            if pair.fold == fold and pair.first in faces and pair.second in faces
        }
        test_people = {photo_id[0] for pair in fold_pairs.values() for photo_id in (pair.first, pair.second)}
        training_faces = [face for face in faces.values() if face.person not in test_people][:_MAX_TRAINING_PHOTOS]
        for indices in np.array_split(list(fold_pairs), -(-len(fold_pairs) // _PAIR_BATCH_SIZE)) if fold_pairs else []:
            templates = {
                fold_pairs[index].first: replace(faces[fold_pairs[index].first], person=str(fold_pairs[index].first))
                for index in indices
            }
            gallery = StudyGallery(list(templates.values()), training_faces=training_faces)
            batch_scores = method.enroll_gallery(gallery)([faces[fold_pairs[index].second] for index in indices])
            scores[indices] = batch_scores[
                np.arange(len(indices)), [gallery.column_by_person[str(fold_pairs[index].first)] for index in indices]
            ]
    return scores


def _build_sections(results: Mapping[str, VerificationResult]) -> list[ReportSection]:
    rates_by_method = {name: result.rates for name, result in results.items()}
    columns = {"accuracy": "Accuracy"}
    columns |= {f"genuine_accepts_at_{name}": f"Genuine accepts at {name} false" for name in FALSE_ACCEPT_RATES}
    curves = {name: (result.roc["false_accepts"], result.roc["genuine_accepts"]) for name, result in results.items()}
    required_pairs_text = ", ".join(
        f"{compute_required_trials(rate):,} for {name}" for name, rate in FALSE_ACCEPT_RATES.items()
    )
    text = (
        "These are one-to-one rates of plain scores: a search of many people errs far more often. Each fold is judged "
        "at the threshold that is best for the other folds. An accept rate is over all the pairs, and is left out "
        f"unless there are enough pairs of different people to measure it: {required_pairs_text}."
    )
    table = build_rate_table("Verification", {name: rates.overall for name, rates in rates_by_method.items()}, columns)
    plots = {"ROC": plot_rate_curves(curves, "False accepts", "Genuine accepts", x_is_rank=False)}
    return [ReportSection("Pairs, by method", text, [table], plots)]


def _build_demographic_sections(
    search_metrics: SearchMetrics | None, cosine_result: VerificationResult
) -> list[ReportSection]:
    """Return the section with each demographic group's search error rates and within-group verification rates."""
    search_rates = search_metrics.rates.groups if search_metrics else {}
    empty_search_rates = dict.fromkeys((FNIR_KEY, FPIR_KEY), estimate_proportion(0, 0))
    empty_pair_rates = dict.fromkeys(cosine_result.rates.overall, estimate_proportion(0, 0))
    rates = {
        name: (search_rates.get(name, empty_search_rates) if search_metrics else {})
        | cosine_result.rates.groups.get(name, empty_pair_rates)
        for name in cosine_result.rates.groups | search_rates
    }
    columns = build_error_columns() | {"accuracy": "Accuracy on pairs", "false_accepts_at_1%": "False accepts of pairs"}
    text = "A group's pairs are those with both people in it. False accepts are at the threshold for 1% of all pairs."
    return build_group_sections(rates, columns, text)
