import re
from pathlib import Path

from tests.algorithms.entries import same_state

README = (Path(__file__).parents[1] / "README.md").read_text()


def test_the_programs_run_and_the_evaluation_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    with_it = {}
    exec(first.replace("30_000", "1_100"), with_it)
    assert (tmp_path / "cartpole.safetensors").exists()
    without, second = dict(with_it), second.replace("30_000", "4_100").partition("print(")[0]
    exec(second, with_it)
    alone = second.replace(" | evaluation.reaches(475)", "").replace(" + evaluation", "")
    exec(alone, without)
    assert [record.step for record in with_it["evaluation"].history] == [2_000, 4_000]
    assert without["evaluation"].history == []
    assert same_state(with_it["agent"].state_dict(), without["agent"].state_dict())


def test_it_links_to_every_page_and_to_nothing_missing():
    root = Path(__file__).parents[1]
    linked = set(re.findall(r"\]\((docs/[^)#]+)", README))
    assert all((root / link).exists() for link in linked)
    unlinked = {f"docs/{page.name}" for page in root.glob("docs/*.md")} - linked
    assert unlinked == {"docs/index.md", "docs/changelog.md"}  # That one shows CHANGELOG.md.
