# /// script
# requires-python = ">=3.10"
# dependencies = ["insightface>=2.1"]
# ///
"""Count InsightFace's false matches for each demographic group, with its small models at its documented threshold.

    uv run benchmarks/insightface_fpir.py FACES OTHERS MODELS

FACES and OTHERS are as for demographic_fpir.py, and MODELS has InsightFace's scrfd_500m_bnkps.onnx and
w600k_mbf.onnx. The strangers are photos, searched in a watchlist of 200 people of their own group and 800 others.
"""

import argparse
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from demographic_groups import GROUP_ENROLLED_COUNT, MAX_STRANGER_COUNT, WATCHLIST_SIZE, read_demographic_groups
from insightface.model_zoo import get_model
from insightface.utils.face_align import norm_crop

COSINE_THRESHOLD = 0.4
PADDING_PIXELS = 48  # Photos are padded because the detector misses a face that fills the image.


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("faces", "others", "models"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    detector, embedder = (get_model(str(args.models / name)) for name in ("scrfd_500m_bnkps.onnx", "w600k_mbf.onnx"))

    @cache
    def embed_photo(photo):
        image = cv2.copyMakeBorder(cv2.imread(str(photo)), *[PADDING_PIXELS] * 4, cv2.BORDER_CONSTANT)
        boxes, landmarks = detector.detect(image, input_size=(224, 224))
        if not len(boxes):
            return None
        embedding = embedder.get_feat(norm_crop(image, landmarks[np.argmax(boxes[:, 2] - boxes[:, 0])]))[0]
        return embedding / np.linalg.norm(embedding)

    def embed_photos(photos):
        return np.array([embedding for embedding in map(embed_photo, photos) if embedding is not None])

    distractors = [
        min(person.glob("*.jpg")) for person in sorted(args.others.iterdir())[: WATCHLIST_SIZE - GROUP_ENROLLED_COUNT]
    ]
    print(f"{'group':18}{'strangers':>10}{'with a face':>13}{'named':>7}")
    for group, people in read_demographic_groups(args.faces).items():
        photos = [args.faces / f"{person}.jpg" for person in people[: GROUP_ENROLLED_COUNT + MAX_STRANGER_COUNT]]
        scores = (
            embed_photos(photos[GROUP_ENROLLED_COUNT:]) @ embed_photos(photos[:GROUP_ENROLLED_COUNT] + distractors).T
        )
        match_count = int((scores.max(axis=1) >= COSINE_THRESHOLD).sum())
        print(f"{group:18}{len(photos) - GROUP_ENROLLED_COUNT:>10}{len(scores):>13}{match_count:>7}", flush=True)


if __name__ == "__main__":
    main()
