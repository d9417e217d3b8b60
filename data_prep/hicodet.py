"""Download HICO-DET's annotations and prepare it. Pass the directory of its images with --source."""

import sys

from .archives import ManualDownload, run_script
from .downloads import RemoteFile

_BASE_URL = "https://raw.githubusercontent.com/fredzzhang/hicodet/e4e234045e0a4128995a2e45e841b3ebe64eda0b"
ARCHIVES: dict[str, RemoteFile | ManualDownload] = {
    "hicodet-images": ManualDownload(
        "HICO_test2015_00000001.jpg",
        "hico_20160224_det.tar.gz from https://drive.google.com/open?id=1QZcJmGVlF9f4h-XLWe9Gkmnmj2z1gSnk",
    ),
    "hicodet-train": RemoteFile(f"{_BASE_URL}/instances_train2015.json"),
    "hicodet-test": RemoteFile(
        f"{_BASE_URL}/instances_test2015.json",
        "cfeaefcc1e006a0d7d205dfba95ac6614341995d18613e016ae650d278757daa",
    ),
}

if __name__ == "__main__":
    sys.exit(run_script("hicodet", ARCHIVES, __doc__))
