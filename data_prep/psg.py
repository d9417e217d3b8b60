"""Prepare the Panoptic Scene Graph (PSG) dataset, with COCO 2017's images.

Download psg.json, and pass its directory with --source.
"""

import sys

from . import coco
from .archives import ManualDownload, run_script
from .downloads import RemoteFile

ARCHIVES: dict[str, RemoteFile | ManualDownload] = {
    "psg": ManualDownload("psg.json", "the full dataset that https://github.com/Jingkang50/OpenPSG links to"),
    "coco-train": coco.ARCHIVES["coco-train"]._replace(unpacked_marker="train2017"),
    "coco-val": coco.ARCHIVES["coco-val"]._replace(unpacked_marker="val2017"),
}

if __name__ == "__main__":
    sys.exit(run_script("psg", ARCHIVES, __doc__))
