"""Download and prepare OvSGTR's VG150 annotations and their Visual Genome images (14.7 GB)."""

import sys

from .archives import run_script
from .downloads import RemoteFile
from .vg import IMAGE_ARCHIVES

ARCHIVES = {
    "vg150": RemoteFile("https://huggingface.co/JosephZ/OvSGTR/resolve/main/vg_data.tar.gz")
} | IMAGE_ARCHIVES

if __name__ == "__main__":
    sys.exit(run_script("vg150", ARCHIVES, __doc__))
