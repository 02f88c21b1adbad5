"""Run the Python examples of the README and of each page, in order."""

import re
from pathlib import Path

import matplotlib
import pytest

import jaxkint as jk

matplotlib.use("Agg")
DOCS = Path(__file__).parent
PAGES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for page in [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
}


# Other packages warn of their own dependencies.
@pytest.mark.filterwarnings("ignore", "error::jaxkint.AccuracyWarning")
@pytest.mark.parametrize("page", [name for name, examples in PAGES.items() if examples])
def test_examples_run(page):
    exec(compile("\n".join(PAGES[page]), page, "exec"), {})


def test_every_public_name_and_flag_is_documented():
    for page, names in (("api.md", jk.__all__), ("flags.md", jk.Flag.__members__)):
        text = (DOCS / page).read_text(encoding="utf-8")
        assert [name for name in names if not re.search(rf"`(jk\.)?{name}\b", text)] == []
