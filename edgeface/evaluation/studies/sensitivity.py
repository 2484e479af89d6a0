"""The sensitivity of recognition to errors in each landmark's position.

The certainty margin is a probe's mated score minus its highest non-mated score.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.interpolate import RegularGridInterpolator

from edgeface.common.arrays import Array, Image
from edgeface.evaluation.scoring.demographic_groups import GroupedRates
from edgeface.evaluation.scoring.plots import plot_heatmaps
from edgeface.evaluation.scoring.report_page import ReportSection, build_group_sections
from edgeface.evaluation.scoring.table import (
    Cell,
    Table,
    build_error_columns,
    format_number_cell,
    format_proportion_cell,
)
from edgeface.evaluation.studies.dataset_split import split_dataset
from edgeface.evaluation.studies.identification import GallerySearcher
from edgeface.evaluation.studies.image_records import ImageRecord
from edgeface.evaluation.studies.options import DatasetLimits
from edgeface.evaluation.studies.scoring_methods import COSINE_METHOD, StudyGallery
from edgeface.evaluation.studies.study import EvaluationResult, Study, StudyReport
from edgeface.vision.face import Face
from edgeface.vision.transforms import STANDARD_SIDE, warp_crop

MAX_OFFSET, EYE_DISTANCE = 15, 60  # Both are in pixels.
MARGIN_FRACTIONS = {"90%": 0.9, "50%": 0.5, "any": 0.0}  # A tolerance is reported for retaining each of these.
# Left and right refer to the image, not to the person.
_LANDMARK_NAMES = {
    "yunet": ["left eye", "right eye", "nose", "left of mouth", "right of mouth"],
    "hog": ["left eye", "right eye", "nose", "left eye's corner", "right eye's corner"],
}
_ALIGNMENT_TITLES = {"least_squares": "least squares on all points", "exact": "exact fit on the eyes and nose"}


@dataclass(frozen=True)
class MarginSurface:
    """The certainty margin as a function of one landmark's offset. The field names are keys of metrics.json."""

    margins: list[
        list[float | None]
    ]  # This is the mean over probes, with a row per y offset and a column per x offset.
    tolerance: dict[str, float | None]  # This is the radius in pixels, up to MAX_OFFSET, for each of MARGIN_FRACTIONS.


@dataclass(frozen=True)
class SensitivityResult:
    """The results of one method with one alignment. The field names are keys of metrics.json."""

    margin: float | None  # This is measured with the landmarks as detected.
    tolerance: dict[str, float | None]  # This is the minimum over the landmarks.
    rates: GroupedRates
    rates_when_moved: GroupedRates
    landmarks: dict[str, MarginSurface]


def shift_landmark(face: Face, landmark_index: int, x_offset: float, y_offset: float) -> Face:
    """Return `face` with one landmark shifted by `x_offset` along the eye line and `y_offset` down from it.

    The offsets are in pixels, at a scale where the eyes are EYE_DISTANCE apart.
    """
    x_axis, landmarks = (face.points[1] - face.points[0]) / EYE_DISTANCE, face.points.copy()
    landmarks[landmark_index] += x_offset * x_axis + y_offset * np.array([-x_axis[1], x_axis[0]])
    return Face(face.box, landmarks, face.confidence)


def align_affine(layout: Array, image: Image, face: Face) -> tuple[Image, Face]:
    """Warp `image` so that the eyes and nose lie exactly on `layout`. The standard alignment then preserves that."""
    padding = STANDARD_SIDE // 4
    matrix = np.linalg.lstsq(np.column_stack([face.points[:3], np.ones(3)]), layout[:3] + padding)[0].T
    box = np.array([0.0, 0, STANDARD_SIDE, STANDARD_SIDE]) + padding
    return warp_crop(image, matrix, STANDARD_SIDE + 2 * padding), Face(box, layout + padding, face.confidence)


def compute_tolerance(margins: Array, min_fraction: float) -> float | None:
    """Return the largest radius within which `margins` stay above `min_fraction` of their value at zero offset.

    The radius is in pixels, in steps of 0.5. It is None if the margin at zero offset is not positive.
    """
    if not (center_margin := margins[len(margins) // 2, len(margins) // 2]) > 0:
        return None
    offsets, radii = np.linspace(-MAX_OFFSET, MAX_OFFSET, len(margins)), np.arange(0, MAX_OFFSET + 0.5, 0.5)
    circle_points = radii[:, None] * np.exp(2j * np.pi * np.arange(64) / 64)
    circle_margins = RegularGridInterpolator((offsets, offsets), margins)(
        np.stack([circle_points.imag, circle_points.real], axis=-1)
    )
    return float(radii[np.logical_and.accumulate((circle_margins > min_fraction * center_margin).all(axis=1))][-1])


def run_sensitivity(study: Study, faces_directory: Path, limits: DatasetLimits, step_pixels: int) -> EvaluationResult:
    """Shift each landmark of each probe over a grid of offsets, search at every offset, and write the report."""
    split = split_dataset(study, faces_directory, limits, include_search=False, progress_weight=0.05)
    landmark_names = _LANDMARK_NAMES[study.pack.manifest.detector.kind]
    offsets = np.linspace(-MAX_OFFSET, MAX_OFFSET, 2 * MAX_OFFSET // step_pixels + 1)
    results: dict[str, dict[str, SensitivityResult]] = {method.name: {} for method in split.methods}

    def measure_alignment(
        alignment: str, align_face: Callable[[Image, Face], tuple[Image, Face]], landmarks: list[str]
    ) -> None:
        templates = study.map_faces(
            split.gallery,
            lambda record, *image_and_face: study.extractor.extract_template(
                record.person, *align_face(*image_and_face)
            ),
            0.05,
        )
        gallery, searchers = StudyGallery(list(templates.values())), []
        for method in split.methods:
            with study.catch_method_errors(method):
                searchers.append(GallerySearcher(method, gallery))

        def compute_margins(record: ImageRecord, image: Image, face: Face) -> Array:
            """Return one probe's margins, with shape (methods, landmarks, y offsets, x offsets).

            Its many perturbed faces are not retained.
            """
            margins = np.empty((len(searchers), len(landmarks), len(offsets), len(offsets)))
            for landmark_index, row in product(range(len(landmarks)), range(len(offsets))):
                images_and_faces = [
                    align_face(image, shift_landmark(face, landmark_index, x_offset, offsets[row]))
                    for x_offset in offsets
                ]
                probes = study.extractor.extract_probe_batch(record.person, images_and_faces)
                for method_margins, searcher in zip(margins, searchers, strict=True):
                    outcomes = searcher.search_probes([record.person] * len(probes), probes)
                    with np.errstate(invalid="ignore"):  # Both scores are -inf if the method could compare nobody.
                        method_margins[landmark_index, row] = outcomes.mated_scores - outcomes.non_mated_scores
            return margins

        margins_by_record = study.map_faces(split.probes, compute_margins, 0.1 * len(landmarks))
        no_face_margins = np.full((len(searchers), len(landmarks), len(offsets), len(offsets)), np.nan)
        all_margins = np.stack([margins_by_record.get(record, no_face_margins) for record in split.probes], axis=1)
        for searcher, method_margins in zip(searchers, all_margins, strict=True):
            results[searcher.name][alignment] = _summarize_margins(
                study, method_margins, [record.person for record in split.probes], landmarks
            )

    measure_alignment("least_squares", lambda image, face: (image, face), landmark_names)
    measure_alignment("exact", partial(align_affine, study.finder.detector.layout), landmark_names[:3])
    search_metrics = study.measure_search(split.gallery, split.probes, 0.05)
    results = {name: method_results for name, method_results in results.items() if method_results}
    metrics = {**split.counts, "offsets": offsets.tolist(), "eye_distance": EYE_DISTANCE, "methods": results}
    search_rates = search_metrics.rates.groups if search_metrics else {}
    shifted_rates = results[COSINE_METHOD]["least_squares"].rates_when_moved
    rates = {
        name: search_rates.get(name, {}) | {"moved": group_rates["rank_1"]}
        for name, group_rates in shifted_rates.groups.items()
    }
    text = "Only the last column has landmarks moved; it is by plain cosines, over all the moves."
    group_sections = build_group_sections(rates, build_error_columns() | {"moved": "Rank 1 when moved"}, text)
    title = "Sensitivity to the landmarks"
    return study.write_report(
        StudyReport(title, split.summary, metrics, search_metrics, group_sections, _build_sections(results))
    )


def _summarize_margins(study: Study, margins: Array, people: list[str], landmarks: list[str]) -> SensitivityResult:
    """Return one method's results from `margins`, which has shape (probes, landmarks, y offsets, x offsets)."""
    center_index, mean_margins = margins.shape[-1] // 2, np.ma.masked_invalid(margins).mean(axis=0)
    surfaces = {
        name: MarginSurface(
            landmark_margins.round(5).tolist(),
            {
                key: compute_tolerance(landmark_margins.filled(np.nan), fraction)
                for key, fraction in MARGIN_FRACTIONS.items()
            },
        )
        for name, landmark_margins in zip(landmarks, mean_margins, strict=True)
    }
    tolerances = {key: [surface.tolerance[key] for surface in surfaces.values()] for key in MARGIN_FRACTIONS}
    return SensitivityResult(
        surfaces[landmarks[0]].margins[center_index][center_index],
        {
            key: min((radius for radius in radii if radius is not None), default=None)
            for key, radii in tolerances.items()
        },
        study.demographic_groups.compute_rates({"rank_1": margins[:, 0, center_index, center_index] > 0}, people),
        study.demographic_groups.compute_rates(
            {"rank_1": margins.ravel() > 0}, np.repeat(people, margins[0].size).tolist()
        ),
        surfaces,
    )


def _build_sections(results: Mapping[str, Mapping[str, SensitivityResult]]) -> list[ReportSection]:
    """Return the summary section and each method's sections. `results` is keyed by method, then by alignment."""
    result_by_label = {
        f"{method}, {_ALIGNMENT_TITLES[alignment]}": result
        for method, method_results in results.items()
        for alignment, result in method_results.items()
    }
    tolerance_headings = [
        f"Pixels that keep {key} margin" if key == "any" else f"Pixels that keep {key}" for key in MARGIN_FRACTIONS
    ]
    rows = [
        (
            label,
            [
                format_number_cell(result.margin, ".3f"),
                *_format_tolerances(result.tolerance),
                *(format_proportion_cell(rates.overall["rank_1"]) for rates in (result.rates, result.rates_when_moved)),
            ],
        )
        for label, result in result_by_label.items()
    ]
    text = (
        "The certainty margin is the distance to the nearest wrong person minus the distance to the right one. One "
        f"landmark at a time is moved by up to {MAX_OFFSET} pixels each way, at {EYE_DISTANCE} pixels between the "
        "eyes. A tolerance is for the worst landmark in its worst direction, on the mean margin."
    )
    sections = [
        ReportSection(
            "Misplaced landmarks",
            text,
            [Table("By method and alignment", ["Margin", *tolerance_headings, "Rank 1", "Rank 1 when moved"], rows)],
        )
    ]
    for method, method_results in results.items():
        landmark_rows = [
            (f"{name}, {_ALIGNMENT_TITLES[alignment]}", _format_tolerances(surface.tolerance))
            for alignment in method_results
            for name, surface in method_results[alignment].landmarks.items()
        ]
        sections += [
            ReportSection(f"Margins: {method}", plots=_plot_margins(method_results)),
            ReportSection(tables=[Table("", tolerance_headings, landmark_rows)]),
        ]
    return sections


def _plot_margins(result_by_alignment: Mapping[str, SensitivityResult]) -> dict[str, Figure]:
    """Return heat maps of the margins for each alignment, all on one colour scale."""
    heatmaps_by_title = {
        _ALIGNMENT_TITLES[alignment].capitalize(): {
            name: np.array(surface.margins, float) for name, surface in result.landmarks.items()
        }
        for alignment, result in result_by_alignment.items()
    }
    values = np.nan_to_num([heatmap for heatmaps in heatmaps_by_title.values() for heatmap in heatmaps.values()])
    value_range, colorbar_label = (values.min(), values.max() + 1e-6), "Mean margin, by pixels moved right and down"
    return {
        title: plot_heatmaps(heatmaps, value_range, colorbar_label, MAX_OFFSET)
        for title, heatmaps in heatmaps_by_title.items()
    }


def _format_tolerances(tolerances: Mapping[str, float | None]) -> list[Cell]:
    return [
        (f"{MAX_OFFSET} or more", "") if radius == MAX_OFFSET else format_number_cell(radius, "g")
        for radius in tolerances.values()
    ]
