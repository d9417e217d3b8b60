"""Prepare Visual Relationship Detection (5,000 images, 1.9 GB). Pass a copy of the images with --source."""

import sys

from .archives import run_script
from .downloads import RemoteFile

ARCHIVES = {
    # First, so that missing images are reported before anything is downloaded.
    "vrd-photos": RemoteFile(
        "http://imagenet.stanford.edu/internal/jcjohns/scene_graphs/sg_dataset.zip",
        unpacked_marker="sg_train_images",
        mirror_hint="Pass --source a directory with sg_dataset.zip, or its sg_train_images and "
        "sg_test_images. Copies are listed at https://github.com/GriffinLiang/vrd-dsr/issues/19 and "
        "https://github.com/coldmanck/RVL-BERT/issues/2",
    ),
    "vrd": RemoteFile(
        "https://cs.stanford.edu/people/ranjaykrishna/vrd/json_dataset.zip",
        unpacked_marker="annotations_train.json",
    ),
}

if __name__ == "__main__":
    sys.exit(run_script("vrd", ARCHIVES, __doc__))
