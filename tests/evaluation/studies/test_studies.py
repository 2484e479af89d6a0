"""End-to-end tests of `edgeface evaluate`, from input files to the report."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from conftest import COLLINS, HOPPER, compose_frame, save_jpeg
from support.packs import write_custom_pack
from typer.testing import CliRunner

from edgeface import EdgefaceError
from edgeface.api.evaluation import evaluate_cmc, evaluate_covariates, evaluate_pairs, evaluate_sensitivity
from edgeface.api.gallery import enroll
from edgeface.api.identify import identify
from edgeface.cli.app import app
from edgeface.common.errors import UsageError
from edgeface.demo import write_clip

BLANK_IMAGE = np.full((220, 220, 3), 90, np.uint8)
NO_LAB_EXTRA_SCRIPT = "import sys; sys.modules.update(sklearn=None, pywt=None); from edgeface.cli import main; main()"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """A directory of two people's photos and a pairs file. h_0002 includes a bystander, and h_0003 has no face."""
    directory = tmp_path_factory.mktemp("faces")
    two_face_image = compose_frame((COLLINS, 0, 0), (HOPPER, 200, 0), size=(620, 220))
    for name, images in {"h": [HOPPER, two_face_image, BLANK_IMAGE], "c": [COLLINS, COLLINS // 2]}.items():
        for photo_number, image in enumerate(images, 1):
            save_jpeg(directory / name / f"{name}_{photo_number:04}.jpg", image)
    (directory / "pairs.txt").write_text("2\t2\nh 1 2\nc 1 2\nh 1 c 1\nh 3 c 1\nh 1 3\nc 2 1\nh 2 c 1\nh 2 c 2\n")
    return directory


@pytest.fixture
def sface_options(shared_directory):
    return {"pack": "sface", "models": shared_directory / "models"}


@pytest.fixture
def unrendered_plots(monkeypatch):
    """Skip the rendering of plots, which is slow. Each study has another test that renders them."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *arguments, **options: None)


def get_counts(estimate):
    """Return the numerator and denominator of a serialised rate estimate."""
    return estimate["count"], estimate["of"]


def run_cli_without_lab_extra(*arguments):
    return subprocess.run(
        [sys.executable, "-c", NO_LAB_EXTRA_SCRIPT, *map(str, arguments)], capture_output=True, text=True
    )


def copy_people(source, target, count, max_photos=None):
    """Copy up to `max_photos` photos of the first `count` people from `source` into `target`. Return `target`."""
    for person_directory in sorted(source.iterdir())[:count]:
        (target / person_directory.name).mkdir(parents=True)
        for photo_path in sorted(person_directory.iterdir())[:max_photos]:
            shutil.copy(photo_path, target / person_directory.name)
    return target


def test_pairs_study_without_lab_extra_counts_every_pair_and_writes_only_report(dataset, tmp_path):
    (tmp_path / "groups.csv").write_text("person,group\nh,<script>$x^$\nc,[red]李\n")
    command = (
        "evaluate",
        "pairs",
        dataset,
        "--pairs",
        dataset / "pairs.txt",
        "--pack",
        "dlib",
        "--report",
        tmp_path / "out",
    )
    result = run_cli_without_lab_extra(*command, "--groups", tmp_path / "groups.csv")
    assert result.returncode == 0, result.stderr
    assert "7 of 8" in result.stdout
    assert result.stdout.startswith("At its default threshold (--fpir 0.001), edgeface missed ")
    assert "Warning" not in result.stderr
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["metrics.json", "report.html"]
    metrics, page = json.loads((tmp_path / "out/metrics.json").read_text()), (tmp_path / "out/report.html").read_text()
    assert (metrics["accuracy"], metrics["pairs_without_a_face"], metrics["several_faces"]) == (7 / 8, 2, 1)
    assert metrics["no_face"] == [str(dataset / "h/h_0003.jpg")]
    assert get_counts(metrics["methods"]["cosine"]["rates"]["groups"]["<script>$x^$"]["accuracy"]) == (1, 2)
    assert metrics["search"]["rates"]["overall"]["missed_at_default"]["of"] == 3
    assert "<script" not in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}


def test_baseline_without_lab_extra_raises_error_naming_extra(dataset, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(EdgefaceError, match=r"edgeface\[lab\]"):
        evaluate_pairs(dataset, dataset / "pairs.txt", tmp_path, baselines="lbph")


def test_missing_or_corrupt_photo_is_reported_and_its_pairs_are_counted(dataset, tmp_path, sface_options):
    shutil.copytree(dataset, tmp_path / "faces")
    (tmp_path / "faces/h/h_0003.jpg").unlink()
    (tmp_path / "faces/c/c_0002.jpg").write_text("not a photo")
    result = evaluate_pairs(
        tmp_path / "faces", dataset / "pairs.txt", tmp_path / "out", baselines="lbph,svm", **sface_options
    )
    assert [name in problem for name, problem in zip(["h_0003", "c_0002"], result.problems, strict=False)] == [True] * 2
    page = (tmp_path / "out/report.html").read_text()
    assert all(name in text for name in ("h_0003", "c_0002") for text in (page, result.summary))
    assert (result.metrics["pairs"], result.metrics["pairs_without_a_face"]) == (8, 5)
    assert result.metrics["methods"]["lbph"]["rates"]["overall"]["accuracy"]["of"] == 8


def test_pairs_study_rejects_directory_without_its_photos(dataset, tmp_path, sface_options):
    with pytest.raises(EdgefaceError, match="5 of the pairs' photos are not there"):
        evaluate_pairs(dataset / "h", dataset / "pairs.txt", tmp_path / "out", **sface_options)


@pytest.mark.usefixtures("unrendered_plots")
def test_probes_come_from_non_gallery_clips_when_available(tmp_path, sface_options):
    for name, portrait, clip_count in (("h", HOPPER, 2), ("c", COLLINS, 1)):
        (tmp_path / "day" / name).mkdir(parents=True)
        for clip_index in range(clip_count):
            frames = [compose_frame((portrait, 20 * clip_index + offset, 20), size=(320, 256)) for offset in range(50)]
            write_clip(tmp_path / "day" / name / f"{clip_index}.mp4", frames)
    result = evaluate_cmc(tmp_path / "day", tmp_path / "out", gallery_size=2, probes=2, **sface_options)
    (comparison,) = result.metrics["comparisons"]
    assert (comparison["gallery_images"], comparison["probes_from_a_gallery_clip"]) == (4, 2)
    assert get_counts(comparison["methods"]["cosine"]["rates"]["overall"]["rank_1"]) == (4, 4)


@pytest.mark.usefixtures("unrendered_plots")
def test_duplicate_photo_is_not_probed_and_faceless_probe_counts_as_miss(dataset, tmp_path, sface_options):
    for name, portrait in (("h", HOPPER), ("c", COLLINS)):
        shutil.copytree(dataset / name, tmp_path / "night" / name)
        save_jpeg(tmp_path / "day" / name / "1.jpg", portrait)
    result = evaluate_cmc([tmp_path / "day", tmp_path / "night"], tmp_path / "out", **sface_options)
    rates = result.metrics["comparisons"][1]["methods"]["cosine"]["rates"]["overall"]
    assert (result.metrics["copies"], get_counts(rates["rank_1"]), rates["false_identifications"]["count"]) == (
        2,
        (2, 3),
        0,
    )


@pytest.mark.usefixtures("unrendered_plots")
def test_study_miss_count_matches_identify(shared_directory, tmp_path, sface_options):
    copy_people(shared_directory / "data/mfr2/bare", tmp_path / "bare", 8, max_photos=1)
    masked_directory = copy_people(shared_directory / "data/mfr2/masked", tmp_path / "masked", 8, max_photos=2)
    result = evaluate_cmc(
        [tmp_path / "bare", masked_directory], tmp_path / "out", gallery_size=1, fpir=0.01, **sface_options
    )
    (comparison,) = [
        row for row in result.metrics["comparisons"] if (row["gallery"], row["probes"]) == ("bare", "masked")
    ]
    enroll(tmp_path / "bare", tmp_path / "g.db", **sface_options)
    events = identify(masked_directory, tmp_path / "g.db", **sface_options).events
    hit_count = sum(f"/{event.candidates[0].person}/" in event.source for event in events if event.candidates)
    photo_count = len(list(masked_directory.glob("*/*")))
    assert 0 < hit_count < photo_count
    assert get_counts(comparison["methods"]["search"]["rates"]["overall"]["missed_at_default"]) == (
        photo_count - hit_count,
        photo_count,
    )


def test_cmc_compares_every_condition_pair_with_distractors_and_baselines(shared_directory, tmp_path, sface_options):
    for lighting in ("even", "side"):
        copy_people(shared_directory / "data/yaleb" / lighting, tmp_path / "yale" / lighting, 3, max_photos=5)
    unoccluded_directory = copy_people(shared_directory / "data/lfw/fit", tmp_path / "bare", 40, max_photos=1)
    options = {
        "distractors": unoccluded_directory,
        "max_distractors": 2,
        "baselines": "all",
        "bare": unoccluded_directory,
    }
    result = evaluate_cmc(tmp_path / "yale", tmp_path / "out", gallery_size=3, probes=2, **options, **sface_options)
    assert result.problems == []
    sizes = [
        (row["gallery"], row["probes"], row["people"], row["probe_images"]) for row in result.metrics["comparisons"]
    ]
    assert sizes == [(gallery, probes, 5, 6) for gallery in ("even", "side") for probes in ("even", "side")]
    methods = result.metrics["comparisons"][0]["methods"]
    assert len(methods) == 10
    assert [methods[name]["curve"] for name in ("cosine", "search", "anavrta")] == [[1] * 5] * 3
    patch_metrics = result.metrics["patch_classifier"]
    assert patch_metrics["face_patches_kept"]["value"] > 0.88
    assert patch_metrics["drawn_disguise_found"]["value"] > 0.3


@pytest.mark.usefixtures("unrendered_plots")
def test_covariates_shift_scores_and_are_reproducible_by_seed(shared_directory, tmp_path, sface_options):
    directory = copy_people(shared_directory / "data/mfr2/bare", tmp_path / "faces", 6)

    def run_study(seed):
        options = {"conditions": ["sunglasses", "sunglasses+blur"], "seed": seed, "cache": tmp_path / "cache"}
        return evaluate_covariates(directory, tmp_path / "out", baselines="fisherfaces", **options, **sface_options)

    first_result = run_study(0)
    shifts = [effect["scores"]["wasserstein_shift"] for effect in first_result.metrics["methods"]["cosine"].values()]
    assert 0 == shifts[0] < shifts[1] < shifts[2]
    assert first_result.problems == [
        "fisherfaces was left out: it must learn from several people, with more than one photo each"
    ]
    assert run_study(0).metrics == first_result.metrics
    assert run_study(1).metrics["methods"] != first_result.metrics["methods"]


def test_report_has_one_group_table_and_plot_and_omits_rate_for_small_sample(shared_directory, tmp_path, sface_options):
    directory = copy_people(shared_directory / "data/mfr2/bare", tmp_path / "faces", 3)
    rows = [f"{person.name},group {index % 2}" for index, person in enumerate(sorted(directory.iterdir()))]
    (tmp_path / "groups.csv").write_text("\n".join(["person,group", *rows]))
    result = evaluate_covariates(
        directory, tmp_path / "out", conditions="dark,mask", groups=tmp_path / "groups.csv", **sface_options
    )
    page = (tmp_path / "out/report.html").read_text()
    groups_section = page[page.index("<h2>Groups") : page.index("<h2>Ranks")]
    assert (groups_section.count("<table"), groups_section.count("<img"), page.count(">group 0<")) == (1, 1, 1)
    assert "too small to tell whether the promised 1 in 1,000 holds" in page[: page.index("<table")]
    assert ">Missed at 1% FPIR<" not in page
    assert result.metrics["methods"]["cosine"]["clean"]["rates"]["overall"]["missed_at_1%_fpir"]["value"] is None


def test_uncalibrated_pack_is_evaluated_without_search_metrics(dataset, tmp_path):
    (tmp_path / "groups.csv").write_text("person,group\nh,x\nc,y\n")
    options = {"pack": write_custom_pack(tmp_path), "groups": tmp_path / "groups.csv"}
    result = evaluate_pairs(dataset, dataset / "pairs.txt", tmp_path / "out", **options)
    assert result.summary.startswith("edgeface's own search could not be run")
    assert (result.metrics["search"], result.tables[0].columns) == (None, ["Accuracy on pairs"])


def test_least_squares_alignment_tolerates_more_landmark_error_than_exact_fit(
    shared_directory, tmp_path, sface_options
):
    directory = copy_people(shared_directory / "data/mfr2/bare", tmp_path / "faces", 4)
    result = evaluate_sensitivity(directory, tmp_path / "out", people=2, step=15, **sface_options)
    least_squares, exact_fit = result.metrics["methods"]["cosine"].values()
    assert (len(least_squares["landmarks"]), len(exact_fit["landmarks"])) == (5, 3)
    assert least_squares["tolerance"]["90%"] > exact_fit["tolerance"]["90%"]
    assert get_counts(least_squares["rates_when_moved"]["overall"]["rank_1"]) == (90, 90)


@pytest.mark.parametrize("study", ["cmc", "covariates", "sensitivity"])
def test_command_forwards_seed_option(dataset, tmp_path, study):
    result = CliRunner().invoke(app, ["evaluate", study, str(dataset), "--report", str(tmp_path), "--seed", "-1"])
    assert "--seed must be at least 0" in str(result.exception)


@pytest.mark.parametrize(
    ("study", "options", "message"),
    [
        (evaluate_cmc, {"gallery_size": 0}, "--gallery-size must be at least 1"),
        (evaluate_cmc, {"fpir": 1}, "--fpir must be"),
        (evaluate_cmc, {"seed": -1}, "--seed must be"),
        (evaluate_cmc, {"max_distractors": 5}, "needs --distractors"),
        (evaluate_cmc, {"baselines": ["anavrta"]}, "needs --bare"),
        (evaluate_covariates, {"conditions": "fog"}, "join any of sunglasses"),
        (evaluate_sensitivity, {"step": 4}, "must divide 15"),
    ],
)
def test_invalid_options_are_rejected_before_output_is_created(dataset, tmp_path, study, options, message):
    with pytest.raises(UsageError, match=message):
        study(dataset, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_unusable_dataset_layout_raises_error_with_cause(dataset, tmp_path, sface_options):
    with pytest.raises(EdgefaceError, match="lower --gallery-size"):
        evaluate_cmc(dataset, tmp_path / "out", **sface_options)
    shutil.copytree(dataset, tmp_path / "mixed/day")
    save_jpeg(tmp_path / "mixed/day/stray.jpg", HOPPER)
    with pytest.raises(EdgefaceError, match=r"stray\.jpg: the files must all be in"):
        evaluate_cmc(tmp_path / "mixed", tmp_path / "out", **sface_options)
    with pytest.raises(EdgefaceError, match="one with two photos or a clip"):
        evaluate_covariates(dataset / "h", tmp_path / "out", **sface_options)
