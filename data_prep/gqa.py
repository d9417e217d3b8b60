"""Download and prepare GQA's scene graphs (43 MB) and their Visual Genome images (14.7 GB)."""

import sys

from .archives import run_script
from .downloads import RemoteFile
from .vg import IMAGE_ARCHIVES

ARCHIVES = {
    "gqa": RemoteFile("https://downloads.cs.stanford.edu/nlp/data/gqa/sceneGraphs.zip")
} | IMAGE_ARCHIVES

if __name__ == "__main__":
    sys.exit(run_script("gqa", ARCHIVES, __doc__))
