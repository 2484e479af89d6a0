"""Measure a pack's accuracy with masks, side lighting and sunglasses, and how well quality predicts its errors.

    uv run benchmarks/occlusion_and_lighting.py DATA [--packs P...] [--plot FILE.svg]

DATA holds lfw/test, mfr2/{bare,masked} and yaleb/{even,side}, each with a directory for every person. The packs must
use the same detector. A probe in which no face is detected counts as a miss.
"""

import argparse
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import wasserstein_distance

from edgeface.common.arrays import normalize_vectors
from edgeface.evaluation.fitting.camera_simulation import SimulatedCamera, simulate_track
from edgeface.evaluation.fitting.decisions import build_qualities, rank_photo
from edgeface.evaluation.fitting.labeled_samples import CropSet, SampleExtractor, build_sample_index, create_keyed_rng
from edgeface.evaluation.studies.degradation import degrade_scene, extract_scene
from edgeface.evaluation.studies.image_records import select_central_face
from edgeface.gallery.calibration_file import load_calibration
from edgeface.gallery.enrollment import list_labeled_files
from edgeface.inference.packs import load_pack
from edgeface.media.images import read_photo
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder
from edgeface.vision.quality import MIN_USABLE_QUALITY, assess_quality

GALLERY_SIZE, PROBES_PER_PERSON, TARGET_FPIR = 1000, 3, 0.01
DISCARD_FRACTIONS = np.linspace(0, 0.6, 13)


def list_photos_by_person(directory):
    """Return a dict from each person's name to the paths of their photos."""
    identity_images = defaultdict(list)
    for person, path in list_labeled_files(directory)[0]:
        identity_images[person].append(path)
    return identity_images


def load_observation(finder, path, condition):
    """Return (image, face) for a photo under `condition` ("filmed", "sunglasses" or None), or None with no face."""
    image = read_photo(path)
    if not (face := select_central_face(finder.detect_in_photo(image), image)):
        return None
    rng, layout = create_keyed_rng(0, f"{path.parent.name}/{path.name}"), finder.detector.layout
    if condition == "filmed":
        return next(simulate_track(image, face, SimulatedCamera.create_random(rng), 1, finder, rng), None)
    if condition == "sunglasses":
        image = degrade_scene(*extract_scene(image, face, layout), layout, [condition], rng.integers(2**32))
        face = select_central_face(finder.detect_in_photo(image), image)
    return face and (image, face)


def rank_gallery(probe, index):
    """Return the recognizer's ranking for `probe`, a sample with one embedding."""
    return rank_photo(probe.embeddings[0], build_qualities(probe)[0], index)


class PackEvaluator:
    """Accuracy metrics for one pack. `use_occluded` parameters select whether occluded templates are searched."""

    def __init__(self, pack, embedder, get_observation):
        self.calibration = load_calibration(pack)
        self._sampler = SampleExtractor(FaceCropper(pack), embedder)
        self._get_observation = get_observation

    def extract_samples(self, identity_images, photo_slice=slice(None), condition=None, for_gallery=False):
        """Return a sample for each selected photo. One with no face gives None, or is omitted if `for_gallery`."""
        cropper, samples = self._sampler.cropper, []
        for person, path in (
            (person, path) for person, paths in identity_images.items() for path in paths[photo_slice]
        ):
            observation = self._get_observation(path, condition)
            crop = observation and cropper.crop_and_check_occlusion(
                *observation, assess_quality(*observation, cropper.finder.detector.layout)[0]
            )
            samples.append(
                crop
                and self._sampler.embed_crops(
                    person, path, CropSet(None if for_gallery else 0, [crop], condition != "filmed")
                )
            )
        return [sample for sample in samples if sample] if for_gallery else samples

    def compute_rank_1(self, gallery, probes, use_occluded=True):
        """Return the fraction of `probes` whose mate has rank 1."""
        index = build_sample_index(gallery, self.calibration, use_occluded)
        return np.mean([bool(probe) and rank_gallery(probe, index)[0].person == probe.person for probe in probes])

    def compute_fpirs(self, gallery, probes, use_occluded=True):
        """Return a (2, probes) array: the mate's FPIR (1 unless it has rank 1), and the best non-mate's."""
        index, rows = build_sample_index(gallery, self.calibration, use_occluded), []
        for probe in probes:
            top_match, second_match = rank_gallery(probe, index)[:2] if probe else (None, None)
            is_correct = probe and top_match.person == probe.person
            rows.append((top_match.fpir, second_match.fpir) if is_correct else (1, top_match.fpir if probe else 1))
        return np.array(rows).T

    def compute_fnir(self, gallery, probes, use_occluded=True):
        """Return the miss rate at the threshold where TARGET_FPIR of `probes` would match a non-mate."""
        mated_fpirs, non_mated_fpirs = self.compute_fpirs(gallery, probes, use_occluded)
        return np.mean(mated_fpirs >= np.quantile(non_mated_fpirs, TARGET_FPIR))

    def compute_margins(self, gallery, probes):
        """Return each probe's raw cosine with its mate, minus its highest cosine with a non-mate."""
        names = np.array([sample.person for sample in gallery])
        templates = {None: [sample.embeddings[0] for sample in gallery]}
        if gallery[0].occluded_templates is not None:
            templates["eyes"] = [sample.occluded_templates[0] for sample in gallery]
        templates, margins = {occlusion: normalize_vectors(np.array(rows)) for occlusion, rows in templates.items()}, []
        for probe in filter(None, probes):
            scores = templates.get(probe.occlusion, templates[None]) @ normalize_vectors(probe.embeddings[0])
            margins.append(scores[names == probe.person].max() - scores[names != probe.person].max())
        return margins


def compute_discard_curves(evaluator, gallery, probes, get_observation):
    """Return an error-versus-discard curve for each quality score: FNIR at TARGET_FPIR over the usable probes left."""
    probes = [probe for probe in probes if probe and probe.qualities[0] >= MIN_USABLE_QUALITY]
    is_missed = evaluator.compute_fpirs(gallery, probes)[0] > TARGET_FPIR
    scores = {
        "face size": [get_observation(Path(probe.source_path), "filmed")[1].size for probe in probes],
        "embedding's norm": [np.linalg.norm(probe.embeddings) for probe in probes],
        "quality before embedding": [probe.qualities[0] for probe in probes],
        "quality": [probe.compute_fused_embedding(evaluator.calibration).quality for probe in probes],
    }
    discard_counts = (DISCARD_FRACTIONS * len(probes)).astype(int)
    return {
        name: [is_missed[np.argsort(values)[count:]].mean() for count in discard_counts]
        for name, values in scores.items()
    }


def evaluate_packs(data_directory, packs, embedders, get_observation, plot_path):
    """Print every metric for each pack, and plot the last pack's discard curves if `plot_path` is given."""
    lfw_photos = list_photos_by_person(data_directory / "lfw" / "test")
    unmasked_photos, masked_photos = (
        list_photos_by_person(data_directory / "mfr2" / name) for name in ("bare", "masked")
    )
    even_light_photos, side_light_photos = (
        list_photos_by_person(data_directory / "yaleb" / name) for name in ("even", "side")
    )
    lfw_subset = dict(list(lfw_photos.items())[:GALLERY_SIZE])
    for pack, embedder in zip(packs, embedders, strict=True):
        evaluator = PackEvaluator(pack, embedder, get_observation)
        gallery = evaluator.extract_samples(lfw_subset, slice(1), for_gallery=True)
        probe_slice = slice(1, 1 + PROBES_PER_PERSON)
        mated_photos = {sample.person: lfw_subset[sample.person] for sample in gallery}
        clean_probes, sunglasses_probes, video_probes = (
            evaluator.extract_samples(mated_photos, probe_slice, condition)
            for condition in (None, "sunglasses", "filmed")
        )
        mask_gallery = gallery + evaluator.extract_samples(unmasked_photos, slice(1), for_gallery=True)
        masked_probes = evaluator.extract_samples(masked_photos)
        side_light_probes = evaluator.extract_samples(side_light_photos)
        side_light_rates = [
            evaluator.compute_rank_1(
                evaluator.extract_samples(even_light_photos, slice(index, index + 1), for_gallery=True),
                side_light_probes,
            )
            for index in range(12)
        ]
        print(
            f"{pack.reference}, with {len(clean_probes)} LFW probes\n"
            f"  side light, rank-1: {np.mean(side_light_rates):.1%}"
        )
        print(
            f"  filmed, missed: {evaluator.compute_fnir(gallery, video_probes):.1%};"
            f" rank-1: {evaluator.compute_rank_1(gallery, video_probes):.1%}"
        )
        print(f"  clean, missed: {evaluator.compute_fnir(gallery, clean_probes):.1%}")
        sunglasses_margins = evaluator.compute_margins(gallery, sunglasses_probes)
        for use_occluded, label in ((False, "bare templates"), (True, "occluded templates")):
            fnir = evaluator.compute_fnir(gallery, sunglasses_probes, use_occluded)
            rank_1 = evaluator.compute_rank_1(mask_gallery, masked_probes, use_occluded)
            print(f"  {label}: masks, rank-1: {rank_1:.1%}; sunglasses, missed: {fnir:.1%}")
        print(
            "  sunglasses, Wasserstein shift:"
            f" {wasserstein_distance(evaluator.compute_margins(gallery, clean_probes), sunglasses_margins):.3f}"
        )
        curves = compute_discard_curves(evaluator, gallery, video_probes, get_observation)
        for name, curve in curves.items():
            print(f"  missed with 0, 20, 40, 60% discarded by {name}:", *(f"{rate:.1%}" for rate in curve[::4]))
    if plot_path:
        axes = Figure(figsize=(6, 3.6), layout="constrained").subplots()
        for name, curve in curves.items():
            axes.plot(100 * DISCARD_FRACTIONS, 100 * np.array(curve), label=name)
        axes.set(xlabel="Face samples discarded, %", ylabel="Missed of the rest, %", ylim=0)
        axes.legend()
        axes.figure.savefig(plot_path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--packs", nargs="+", default=["sface"])
    parser.add_argument("--plot", type=Path, help="output file for the last pack's error-versus-discard curves")
    args = parser.parse_args()

    packs = [load_pack(reference) for reference in args.packs]
    evaluate_packs(
        args.data,
        packs,
        map(Embedder, packs),
        cache(partial(load_observation, FaceCropper(packs[0]).finder)),
        args.plot,
    )


if __name__ == "__main__":
    main()
