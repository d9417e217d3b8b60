"""Download and prepare Visual Genome with its full vocabulary, region captions and images (14.7 GB)."""

import sys

from .archives import run_script
from .downloads import RemoteFile

_ANNOTATIONS_URL = "https://homes.cs.washington.edu/~ranjay/visualgenome/data/dataset"
# The keys name directories of earlier downloads, so they must not change.
IMAGE_ARCHIVES = {
    "vg-photos-1": RemoteFile("https://cs.stanford.edu/people/rak248/VG_100K_2/images.zip"),  # 9.2 GB
    "vg-photos-2": RemoteFile("https://cs.stanford.edu/people/rak248/VG_100K_2/images2.zip"),  # 5.5 GB
}
ARCHIVES = {
    f"vg-{name}": RemoteFile(f"{_ANNOTATIONS_URL}/{name}.json.zip")
    for name in ("image_data", "objects", "relationships", "region_descriptions")
} | IMAGE_ARCHIVES

if __name__ == "__main__":
    sys.exit(run_script("vg", ARCHIVES, __doc__))
