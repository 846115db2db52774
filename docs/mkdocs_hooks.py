"""MkDocs hooks that give the site the repository's layout, the command line's help and a tidy API reference."""

from pathlib import Path

import click
import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from rayform.jobs.cli.main import rayform

ROOT = Path(__file__).parent.parent
PUBLISHED = ("*.md", "docs/*.md", "docs/*.png", "cluster/deploy/*")
HELP_MARKER = "<!-- The help of each command goes here. -->"
RECORDS = {"Settings", "ReadOptions", "TaskConfig", "EngineConfig", "Summary", "RequestOutput"}
RECORDS |= {"StructuredOutputsParams", "PoolingParams"}


class FieldsOnly(griffe.Extension):
    """Hides the methods and properties of the classes in RECORDS, of which only the fields are public."""

    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        if cls.name in RECORDS:
            for name, member in list(cls.members.items()):
                if member.is_function or "property" in member.labels:
                    cls.del_member(name)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Publish files at their paths in the repository, so that one relative link works in both places."""
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT).as_posix() for pattern in PUBLISHED for path in ROOT.glob(pattern)]
    return Files([*theme, *(File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths)])


def on_page_markdown(markdown: str, **_: object) -> str:
    """Replace the marker in the command-line reference with each command's `--help`."""
    if HELP_MARKER not in markdown:
        return markdown
    sections = []
    for name, command in rayform.commands.items():
        context = click.Context(command, info_name=f"rayform {name}", terminal_width=110)
        sections.append(f"## rayform {name}\n\n```text\n{command.get_help(context)}\n```")
    return markdown.replace(HELP_MARKER, "\n\n".join(sections))
