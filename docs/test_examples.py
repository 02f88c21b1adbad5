"""Run the Python examples of the README and of each page, in order."""

import inspect
import re
from pathlib import Path

import matplotlib
import pytest

import jaxkint as jk
from jaxkint.weights.base import Method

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


def public_names():
    for space, names in (
        (jk, set(jk.__all__) - {"bounds", "plot"}),
        (jk.plot, jk.plot.__all__),
        *((space, vars(space)) for space in (jk.bounds, jk.Estimate, jk.Posterior, jk.Quadrature)),
    ):
        for name in sorted(names):
            member = getattr(space, name, None)
            own = space is not jk.bounds or inspect.getmodule(member) is space
            if own and name[0] != "_" and (inspect.isfunction(member) or inspect.isclass(member)):
                yield pytest.param(member, id=f"{space.__name__}.{name}")


@pytest.mark.parametrize("member", list(public_names()))
def test_help_gives_the_arguments_the_result_and_an_example(member):
    text = member.__doc__
    assert ">>>" in text
    if inspect.isfunction(member):
        assert "Returns\n" in text
    elif not issubclass(member, Method | jk.Kernel):
        return
    listed = re.findall(r"^(\w+(?:, \w+)*)(?: : .*)?$", inspect.cleandoc(text), re.MULTILINE)
    assert set(inspect.signature(member).parameters) <= {"self", *", ".join(listed).split(", ")}
