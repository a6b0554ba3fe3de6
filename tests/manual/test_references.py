"""What the manual points to exists, and it covers the whole Python API."""

import inspect
import re

import gradgate
from scripts.doc_tables import PAGES, ROOT
from tests.manual.pages import anchors_of, each_page, links_of, spans_of

SOURCES = ("gradgate", "parity", "gpu", "oracle", "scripts", "examples")


@each_page
def test_its_links_lead_somewhere(page):
    for link in links_of(page):
        if not link.startswith("https://"):
            name, _, anchor = link.partition("#")
            target = (page.parent / name).resolve() if name else page
            assert target.exists(), link
            assert not anchor or anchor in anchors_of(target), link


@each_page
def test_the_files_and_modules_that_it_names_exist(page):
    for span in spans_of(page):
        for word in span.split():
            if word.startswith(tuple(f"{folder}/" for folder in (*SOURCES, "tests"))):
                assert (ROOT / word).exists(), word
            elif re.fullmatch(r"\w+\.cuh?", word):
                assert (ROOT / "gpu/kernels" / word).exists(), word
        for module in re.findall(r"python -m ([\w.]+)", span):
            path = ROOT / module.replace(".", "/")
            assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module


def test_the_pages_that_the_sources_name_exist():
    files = [file for folder in SOURCES for file in (ROOT / folder).rglob("*.py")]
    named = {x for file in files for x in re.findall(r"docs/[\w-]+\.md", file.read_text("utf-8"))}
    assert named <= {page.relative_to(ROOT).as_posix() for page in PAGES}


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert {page.relative_to(ROOT).as_posix() for page in others} <= set(links_of(readme))


def signature_of(function):
    """Without `self` and annotations, as the reference writes it."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{function.__name__}{inspect.Signature(bare)}".replace("'", '"')


def test_the_reference_has_every_public_name_and_signature():
    def public(kind):
        return {name: value for name, value in vars(kind).items() if not name.startswith("_")}

    functions = [gradgate.train, gradgate.Trainer, gradgate.load, gradgate.check]
    functions += [*public(gradgate.Model).values()]
    report = public(gradgate.CheckReport)
    expected = {
        *(f"gradgate.{name}" for name in gradgate.__all__),
        *map(signature_of, functions),
        *inspect.get_annotations(gradgate.LossAndGrads),
        *inspect.get_annotations(gradgate.Completion),
        *public(gradgate.Run),
        *(signature_of(value) if callable(value) else name for name, value in report.items()),
    }
    assert expected <= set(spans_of(ROOT / "docs/reference.md"))
