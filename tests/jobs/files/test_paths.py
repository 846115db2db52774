import pytest

from rayform.jobs.files.paths import scrubbed, without_secrets


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("s3://key:a/b+c@bucket/x@y?region=r", "s3://bucket/x@y"),
        ("s3://bucket/part-?.parquet", "s3://bucket/part-?.parquet"),
        ("s3://bucket/t=10:30/a@b", "s3://bucket/t=10:30/a@b"),
        ("abfs://box@account.dfs.example/x?sv=1&sig=hush", "abfs://account.dfs.example/x"),
        ("hdfs://host:8020/user/a@b", "hdfs://host:8020/user/a@b"),
        ("hf://datasets/owner/name@main/x", "hf://datasets/owner/name@main/x"),
        ("https://me:hush@host:8265/?hush", "https://host:8265/"),
        ("http://:hush@host", "http://host"),
        ("data/a:b@c?d=e", "data/a:b@c?d=e"),
    ],
)
def test_only_secrets_are_left_out(location, shown):
    assert without_secrets(location) == shown
    assert (
        scrubbed(f"cannot read '{location}' ({location}): {location}.") == f"cannot read '{shown}' ({shown}): {shown}."
    )
