"""What a cluster runs for a submitted job, whose settings were uploaded inside the package."""

import os
import sys
from pathlib import Path

from ..spec.settings import SUBMITTED_FILE
from .main import main

if __name__ == "__main__":
    package = Path(__file__).parents[2]
    os.chdir(package.parent)  # Workers import from this directory first, so it must hold no other rayform.
    main(["run", str(package / SUBMITTED_FILE), *sys.argv[1:]])
