"""How a planted bug's edit finds its place, and what it survives."""

import re

import pytest

from gradgate.gpu.edits import replace, tokenize
from gradgate.parity.planted.catalogue import BUGS
from tests.parity_.renaming import local_names, renamed


def tokens(source, python):
    return [token.text for token in tokenize(source, python)]


@pytest.mark.parametrize(
    ("source", "old", "new", "result"),
    [
        ("if (i<n) /* i < n */ f();", "i < n", "i <= n", "if (i<=n) /* i < n */ f();"),
        ("wait();  // why\nreturn x;", "wait(); return", "return", "  // why\nreturn x;"),
        ("return(x);", "return(x)", "return x", "return x;"),
        ('asm("cvt.rn.f32 // x");', "cvt.rn.f32", "cvt.rz.f32", 'asm("cvt.rz.f32 // x");'),
        ("sum += y * y;", "total += g * g", "total = g * g + g", "sum = y * y + y;"),
        ("a = t.row + r;", "t.row + row", "t.row - row * row", "a = t.row - r * r;"),
        (
            "u[i] = 1;" + ";" * 30 + "v[j] = 1;",
            "x[j] = 1",
            "x[j] = 2",
            "u[i] = 1;" + ";" * 30 + "v[j] = 2;",
        ),
    ],
)
def test_an_edit_changes_only_what_differs_and_follows_renames(source, old, new, result):
    assert replace(source, old, new, python=False) == result


@pytest.mark.parametrize(
    ("source", "old", "message"),
    [
        ("f(); f();", "f();", "2 times,"),
        ("a = 1; b = 1;", "c = 1", "2 times under other names"),
        ("// x = 1", "x = 1", "0 times"),
        ("total = 1;", "tal = 2", "0 times"),
        ("y = a * b;", "x * x", "0 times"),  # one name cannot become two
        ("y = a * a;", "u * v", "0 times"),  # nor two names one
        ("y = a + c; b = 0;", "a + b", "0 times"),  # b is still there, so it was not renamed
        ("__syncwarp();", "__syncthreads();", "0 times"),
        ("y = cos(x);", "sin(x)", "0 times"),
    ],
)
def test_an_absent_or_ambiguous_match_is_an_error(source, old, message):
    with pytest.raises(ValueError, match=message):
        replace(source, old, "", python=False)


def test_python_may_be_wrapped_and_documented():
    source = '''"""f(a // 2, b)"""\ny = f(\n    a // 2,  # f(a // 2, b)\n    b,\n)'''
    assert replace(source, "f(a // 2, b)", "f(a // 2, 0)", True) == source.replace(" b,", " 0,")


def outcomes(change):
    """For each bug, whether it makes the same edit in the changed source. None is an error."""
    found = {}
    for name, bug in BUGS.items():
        (_, old, new), source = bug.edit, bug.edit.path.read_text()
        python = bug.edit.path.suffix == ".py"
        names = local_names(source, python)
        try:
            got = replace(change(source, names, python), old, new, python)
        except ValueError:
            found[name] = None
        else:
            wanted = change(bug.edit.result(), names, python)
            found[name] = tokens(got, python) == tokens(wanted, python)
    return found


def test_every_bug_survives_reformatting_and_new_comments():
    def reformatted(source, names, python):
        comment = "  # x = 1" if python else "  // __syncthreads();"
        source = source if python else re.sub(r"//.*", "", source)
        return re.sub(r'(?m)^[^"#\n]*$', lambda m: m[0].replace(", ", f",{comment}\n "), source)

    assert [name for name, same in outcomes(reformatted).items() if not same] == []


def test_most_bugs_survive_the_renaming_of_every_variable():
    found = outcomes(renamed)
    assert sum(map(bool, found.values())) > 0.85 * len(found)
