import re
from pathlib import Path

import pytest

from deepspike.recipes import load_recipe

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {"__name__": "example"})


def test_the_example_recipe_loads(tmp_path):
    (tmp_path / "mine.toml").write_text(blocks(ROOT / "docs" / "training.md", "toml")[0])
    assert load_recipe(tmp_path / "mine.toml").model_options["neuron"] == {"kind": "lif", "tau": 3.0}
