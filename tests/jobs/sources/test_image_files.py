"""A folder of images as an input."""

import pytest

from rayform.jobs.sources import source
from rayform.jobs.sources.source import Source
from tests.jobs.steps.support import requests_of
from tests.jobs.store.test_folder import write_all
from tests.jobs.support import numbered, output, plan, png, shard_files, write_input

NAMES = ["a.PNG", "empty.jpg", "kind=bill/b c.tiff"]


@pytest.fixture
def scans(tmp_path):
    (folder := tmp_path / "scans" / "kind=bill").mkdir(parents=True)
    for name in [*NAMES, "README", "notes.txt", "._a.png"]:
        (folder.parent / name).write_bytes(b"" if "empty" in name else png("red") + bytes(100_000))
    return folder.parent


def test_each_file_is_a_row_and_its_own_image(scans, tmp_path):
    job = plan(tmp_path, input=scans, prompt="What?")
    [table] = job.source.read([range(job.layout.rows)])
    assert table.to_pydict() == {"path": NAMES, "kind": [None, None, "bill"]}
    first, _, last = requests_of(table, job.tasks.first, folder=job.source.folder)
    assert first.prompt.images == last.prompt.images == [(scans / "a.PNG").read_bytes()]
    assert job.manifest.first.task["image_columns"] == ["path"]


@pytest.mark.parametrize(("pattern", "names"), [("**/*.tiff", NAMES[2:]), ("a.PNG", NAMES[:1])])
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_glob_or_one_file(scans, tmp_path, pattern, names, scheme):
    job = plan(tmp_path, input=f"{scheme}{scans}/{pattern}", prompt="What?")
    [table] = job.source.read([range(job.layout.rows)])
    assert table["path"].to_pylist() == names
    assert [len(row.prompt.images) for row in requests_of(table, job.tasks.first, folder=job.source.folder)] == [1]


def test_the_folder_of_a_uri_keeps_its_keys_and_options():
    folder = source._folder_of("s3://key:secret@bucket/my scans/*/?.png?region=x", "b/my scans/*/?.png", "b/my scans")
    assert folder == "s3://key:secret@bucket/my scans?region=x"


@pytest.mark.parametrize("name", ["rows.parquet", "000000_0"])
def test_a_table_beside_its_images_is_the_input(scans, name):
    (scans / "README").unlink()
    write_input(scans, numbered(2))
    (scans / "in.parquet").rename(scans / name)
    assert [file.name for file in Source(str(scans)).files] == [name]


def test_it_resumes_after_a_move_and_notices_an_edit(scans, tmp_path):
    def job():
        return plan(tmp_path, input=tmp_path / "moved", prompt="What?", shard_rows=2)

    write_all(plan(tmp_path, input=scans, prompt="What?", shard_rows=2))
    shard_files(tmp_path)[1].unlink()
    scans = scans.rename(tmp_path / "moved")
    assert write_all(job(), finish=True) == [1]
    assert output(tmp_path)["path"].to_pylist() == NAMES
    (scans / "a.PNG").write_bytes(b"x" + (scans / "a.PNG").read_bytes()[1:])
    with pytest.raises(ValueError, match=r"the input file a\.PNG was edited"):
        write_all(job())
    (scans / "new.gif").touch()
    with pytest.raises(ValueError, match=r"the input file new\.gif is new"):
        job()


def test_the_processors_options_are_part_of_the_job_and_the_allowed_hosts_are_not(scans, tmp_path):
    write_all(plan(tmp_path, input=scans, prompt="What?"))
    assert write_all(plan(tmp_path, input=scans, prompt="What?", engine={"allowed_media_domains": ["a.test"]})) == []
    with pytest.raises(ValueError, match="mm_processor_kwargs was not set"):
        plan(tmp_path, input=scans, prompt="What?", engine={"mm_processor_kwargs": {"max_pixels": 9}})
    with pytest.raises(ValueError, match="image_columns was"):
        plan(tmp_path, input=scans, prompt="What?", image_columns=[])
