"""Which statements count as changed."""

import pytest

from kvcheck.search.change.statements import changed_lines, changed_statements, is_same_code

OLD = '''\
import os


class Pool:
    @staticmethod
    def free(pages, eager=False):
        """Gives them back."""
        if eager:
            release(pages)
            count(pages)
        else:
            later(
                pages,
                "# no comment",
            )
        return len(pages)
'''


def changed(old, new, encode=str.encode):
    assert old in OLD
    statements = changed_statements(OLD.encode(), encode(OLD.replace(old, new)), "pool.py")
    return [(each.line, each.function) for each in statements]


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ("release(pages)", "release(pages[1:])", [9]),
        ("                pages,", "                pages[1:],", [12]),
        ("# no comment", "# a string", [12]),
        ("if eager", "if not eager", [8]),
        ("        return", "            return", [16]),
        ("@staticmethod", "@classmethod", [6]),
        # What is left beside a removed line, in the same block.
        ("            release(pages)\n", "", [9]),
        ("            count(pages)\n", "", [9]),
        ("        return len(pages)\n", "", [12]),
    ],
)
def test_a_statement_counts_once_at_its_first_line(old, new, lines):
    assert changed(old, new) == [(line, "Pool.free") for line in lines]


def test_a_statement_outside_any_function_is_the_modules():
    assert changed("import os", "import sys") == [(1, "<module>")]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("class Pool", "# Moved.\n\n\nclass Pool"),
        ("count(pages)", "count(pages)  # Twice.  "),
        ("Gives them back.", "Gives\n        them back."),
    ],
)
def test_comments_docstrings_and_blank_lines_are_no_change(old, new):
    assert changed(old, new) == []


def test_a_change_with_no_statement_of_its_own_is_a_change_all_the_same():
    old = b"class Fields:\n    a: int\n"
    assert not is_same_code(old, old + b"    b: int\n")
    assert is_same_code(old, old + b"    # b\n")


def test_line_endings_and_a_bom_are_no_change():
    assert changed("os", "os", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")) == []


def test_a_new_signature_has_run_only_once_the_function_has():
    [statement] = changed_statements(OLD.encode(), OLD.replace("=False", "=True").encode(), "")
    assert (statement.line, statement.runs_at) == (6, range(8, 9))


@pytest.mark.parametrize("source", [b"def (", b"return 1"])
def test_only_the_new_file_must_compile(source):
    assert changed_statements(source, b"x = 1", "")
    with pytest.raises(SyntaxError):
        changed_statements(b"x = 1", source, "")


def test_in_another_language_each_line_counts():
    assert changed_lines(b"a\nb\nc\nd\n", b"a\nB\nBB\nc\n") == [2, 3, 5]
