"""Prepare PySGG's subset of Open Images V6. Download it (38 GB), and pass its directory with --source.

PySGG is the scene graph codebase whose preprocessed annotations most papers use.
"""

import sys

from .archives import ManualDownload, run_script

ARCHIVES = {
    "openimages": ManualDownload(
        "vrd-test-anno.json", "Openimage V6 from https://github.com/SHTUPLUS/PySGG/blob/HEAD/DATASET.md"
    )
}

if __name__ == "__main__":
    sys.exit(run_script("openimages", ARCHIVES, __doc__))
