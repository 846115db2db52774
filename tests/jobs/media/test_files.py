"""Which paths and URIs a cell may open."""

import os
from contextlib import closing

import pytest

from rayform.jobs.files.filesystems import locate
from rayform.params import media
from tests.jobs.files.servers import Gcs
from tests.jobs.media.support import PNG, reader

OUTSIDE = "it is not under the input's folder or allowed_local_media_path"


@pytest.fixture
def root(tmp_path):
    for name in ("input/a b%20é.png", "input/deep/a.png", "input-2/a.png", "allowed/a.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(PNG)
    links = {"input/in": "input/deep", "input/out": "input-2", "input/out.png": "input-2/a.png", "alias": "input"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    return tmp_path


def test_paths_open_under_both_folders_with_links_resolved(root):
    odd = root / "input/a b%20é.png"
    cells = [odd.name, odd, odd.as_uri(), f"file:{root}/alias/deep/a.png", "in/a.png", "../allowed/a.png"]
    for base in (root / "input", root / "alias", (root / "input").as_uri()):
        assert reader(base, allowed_local_media_path=root / "allowed").read(cells) == [PNG] * len(cells)


def test_nothing_else_opens_and_the_error_does_not_tell_what_exists(root):
    other = root / "input-2/a.png"
    for cell in (
        other,
        other.as_uri(),
        "../input-2/a.png",
        "../gone.png",
        "out/a.png",
        "out.png",
        "out/../allowed/a.png",
    ):
        with pytest.raises(ValueError, match=f"{OUTSIDE}, which is not set$"):
            reader(root / "input").read(cell)


def test_without_an_input_only_the_allowed_folder_opens(root, monkeypatch):
    monkeypatch.chdir(root)
    assert reader(allowed_local_media_path="allowed").read("allowed/a.png") == [PNG]
    with pytest.raises(ValueError, match="not under allowed_local_media_path, which is not set"):
        reader().read("allowed/a.png")


def test_only_a_regular_file_within_the_limit_is_read(root):
    os.mkfifo(root / "input/pipe")
    with (root / "input/huge").open("wb") as file:
        file.truncate(media.MAX_FILE_BYTES + 1)
    causes = {
        "pipe": "not a regular file",
        "deep": "not a regular file",
        "huge": "larger than the limit of 128 MiB",
        "gone.png": "no such file",
        "a\0b": "null",
        "a" * 100_000: "too long",
    }
    for cell, cause in causes.items():
        with pytest.raises(ValueError, match=f"^cannot open the image .{{1,200}}: .*{cause}"):
            reader(root / "input").read(cell)


def test_an_object_store_opens_under_the_inputs_folder_by_the_inputs_own_options(root):
    with closing(Gcs()) as store:
        filesystem, bucket = locate(store.uri(""))
        for key in ("input/a b.png", "input-2/a.png"):
            with filesystem.open_output_stream(f"{bucket}/{key}") as stream:
                stream.write(PNG)
        read = reader(store.uri("input")).read
        cells = ["a b.png", "./deep/../a b.png", f"gs://{bucket}/input/a%20b.png", store.uri("input/a b.png")]
        assert read([*cells, f"gs://{bucket}/input/a b.png?no_such_option=1"]) == [PNG] * 5
        with pytest.raises(ValueError, match="no such file"):
            read("gone.png")
        outside = ["../input-2/a.png", f"gs://{bucket}/input/../input-2/a.png", root / "input/deep/a.png"]
        for cell in (*outside, store.uri("input-2/a.png") + "&key=hush"):
            with pytest.raises(ValueError, match=OUTSIDE) as caught:
                read(cell)
            assert "hush" not in str(caught.value)
        assert reader(allowed_local_media_path=store.uri("input-2")).read(f"gs://{bucket}/input-2/a.png") == [PNG]
