import re
from pathlib import Path

from tests.algorithms.entries import same_state

README = (Path(__file__).parents[1] / "README.md").read_text()


def test_the_program_leaves_the_weights_that_it_would_without_its_evaluation(capsys):
    program = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1].replace("30_000", "4_100")
    with_it, without = {}, {}
    exec(program, with_it)
    printed = capsys.readouterr().out.splitlines()
    exec(program.replace("evaluation, seed=0", "seed=0"), without)
    assert [line.split()[0] for line in printed] == ["2000", "4000"]
    assert (len(with_it["eval_hook"].rewards), without["eval_hook"].rewards) == (10, [])
    assert same_state(with_it["agent"].state_dict(), without["agent"].state_dict())


def test_it_links_to_every_page_and_to_nothing_missing():
    root = Path(__file__).parents[1]
    linked = set(re.findall(r"\]\((docs/[^)#]+)", README))
    assert all((root / link).exists() for link in linked)
    assert {f"docs/{page.name}" for page in root.glob("docs/*.md")} - linked == {"docs/index.md"}
