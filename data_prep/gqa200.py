"""Prepare GQA200, with Visual Genome's images (14.7 GB). Pass its JSON files' directory with --source.

GQA200 is the subset of GQA with 200 object classes and 100 predicates.
"""

import sys

from .archives import ManualDownload, run_script
from .downloads import RemoteFile
from .vg import IMAGE_ARCHIVES

_ANNOTATIONS = "the GQA annotations of https://github.com/dongxingning/SHA-GCL-for-SGG/blob/HEAD/DATASET.md"
ARCHIVES: dict[str, RemoteFile | ManualDownload] = {
    **{name: ManualDownload(f"GQA_200_{name}.json", _ANNOTATIONS) for name in ("Train", "Test", "ID_Info")},
    **IMAGE_ARCHIVES,
}

if __name__ == "__main__":
    sys.exit(run_script("gqa200", ARCHIVES, __doc__))
