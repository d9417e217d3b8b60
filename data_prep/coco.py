"""Download and prepare COCO 2017 with its captions (20.4 GB)."""

import sys

from .archives import run_script
from .downloads import RemoteFile

_BASE_URL = "http://images.cocodataset.org"
ARCHIVES = {
    "coco": RemoteFile(
        f"{_BASE_URL}/annotations/annotations_trainval2017.zip",
        "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
    ),
    "coco-train": RemoteFile(
        f"{_BASE_URL}/zips/train2017.zip", "69a8bb58ea5f8f99d24875f21416de2e9ded3178e903f1f7603e283b9e06d929"
    ),
    "coco-val": RemoteFile(
        f"{_BASE_URL}/zips/val2017.zip", "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05"
    ),
}

if __name__ == "__main__":
    sys.exit(run_script("coco", ARCHIVES, __doc__))
