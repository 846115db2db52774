"""Neither secrets nor control characters reach a terminal or a log."""

import logging

import pytest

from rayform.jobs.cli import preview
from tests.jobs.support import MODEL, write_input

SIGNED = "https://ann:hush@host.test/scan.png?X-Amz-Signature=hush#hush"
ESCAPES = "\x1b[2J\x9b\r\u202e"
SHOWN = r"\u001b[2J\u009b\r\u202e"


@pytest.mark.parametrize("name", ["rayform", "rayform.fallbacks"])
def test_the_log_is_scrubbed_for_any_handler(caplog, name):
    try:
        raise OSError(SIGNED + " " + ESCAPES)
    except OSError:
        logging.getLogger(name).warning("100%% of %s\nand %s", SIGNED, ESCAPES, exc_info=True)
    assert caplog.messages == [f"100% of https://host.test/scan.png\nand {SHOWN}"]
    assert caplog.text.endswith(f"OSError: https://host.test/scan.png {SHOWN}\n")


@pytest.mark.parametrize("url", [SIGNED, SIGNED.replace(":hush", ":" + "hush" * 100)])
def test_a_cell_is_scrubbed_before_the_preview_cuts_it(url):
    assert preview._line("image", url, 60) == "  image: https://host.test/scan.png"


def test_check_prints_neither(rayform, tmp_path):
    write_input(tmp_path, {"text": [f"{SIGNED} {ESCAPES[:4]}"]})
    status, out, err = rayform(f"check --model {MODEL} --input in.parquet --prompt {{text}}")
    assert (status, r"https://host.test/scan.png \u001b[2J" in out, "hush" in out + err) == (0, True, False)


def test_a_files_name_in_an_error_is_text(rayform):
    status, _, err = rayform("run 'a\x1b[2J\x9b.yaml'")
    assert (status, r"a\u001b[2J\u009b.yaml" in err) == (2, True)
