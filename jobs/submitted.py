"""What a cluster runs for a submitted job, whose settings were uploaded beside this file."""

import os
import sys
from pathlib import Path

from .cli import main

SETTINGS_FILE = "job.json"

if __name__ == "__main__":
    here = Path(__file__).parent
    os.chdir(here.parent.parent)  # Workers import from this directory first, so it must hold no other rayform.
    main(["run", str(here / SETTINGS_FILE), *sys.argv[1:]])
