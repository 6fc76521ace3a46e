"""The manual is run, and checked against the code."""

import json
import re
import shlex
import shutil

import pytest
from helpers import ROOT, blocks, cli, write_heart
from typer.main import get_command

import silomark
from silomark.cli import app
from silomark.study.settings import Study, subsection

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def reference_rows(section=Study, prefix=""):
    for name, field in section.model_fields.items():
        if nested := subsection(field):
            yield from reference_rows(nested, f"{prefix}{name}.")
            continue
        unset = field.is_required() or field.default in (None, (), {})
        default = "" if unset else f"`{json.dumps(field.default)}`"
        yield f"| `{prefix}{name}` | {default} | {' '.join(field.description.split())} |"


def test_study_reference_lists_exactly_the_settings():
    lines = (ROOT / "docs/study-file.md").read_text().splitlines()
    assert [line for line in lines if line.startswith("| `")] == list(reference_rows())


@pytest.mark.parametrize("page", [p.name for p in PAGES if "```python" in p.read_text()])
def test_python_examples_run(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    examples = "\n".join(blocks(f"docs/{page}", "python"))
    assert "assert " in examples
    exec(examples, {})


def test_the_references_name_every_function_and_command():
    python, commands = ((ROOT / f"docs/{page}.md").read_text() for page in ("python", "commands"))
    assert [name for name in silomark.__all__ if f"`{name}`" not in python] == []
    assert [name for name in get_command(app).commands if f"`{name}" not in commands] == []


def test_tutorial_runs_on_files_of_the_heart_datas_form(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "heart").mkdir()
    write_heart(tmp_path / "heart")
    for line in "".join(blocks("docs/tutorial.md", "sh")).replace("\\\n", "").splitlines():
        program, *words = shlex.split(line.partition(">")[0])
        if program == "cp":
            shutil.copy(*words)
        else:
            result = cli(*words)
            assert result.exit_code == 0, result.output
    assert "copy of hungarian" in result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())
    ):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.M
        )
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        ]
