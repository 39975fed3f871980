"""The code in the docs runs, and their links lead somewhere."""

import re

import pytest

from tests.support.decoders import write_folder
from tests.support.embedders import write_encoder_folder
from tests.support.pages import ROOT, check_readme, code, run_page

PAGES = sorted((ROOT / "docs").glob("*.md"))


@pytest.mark.parametrize("page", [page for page in PAGES if code(page)], ids=lambda page: page.name)
def test_samples_run(page, tmp_path):
    write_folder(tmp_path / "chat-model")
    write_encoder_folder(tmp_path / "embedding-model")
    run_page(page, tmp_path)


def test_the_readme_streams_from_a_model_in_the_hubs_layout(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_folder(tmp_path, file="onnx/model_q4.onnx"))
    exec(re.sub(r'"hf://.*?"', '"."', code(ROOT / "README.md", "py")), {})
    assert capsys.readouterr().out


@pytest.mark.download
def test_the_readme_example_runs(tmp_path):
    check_readme(ROOT / "README.md", tmp_path)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "benchmarks/README.md", *PAGES], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in readme] == []
