"""tools/mutate.py takes minutes, so this only checks that it still fits the source."""

import ast

import mutate


def test_every_breakage_applies_and_leaves_valid_python():
    for each in mutate.MUTATIONS:
        source = (mutate.ROOT / each.path).read_text()
        assert source.count(each.old) == 1, f"{each.path} must hold {each.old!r} exactly once"
        ast.parse(source.replace(each.old, each.new))


def test_every_suite_exists():
    named = {word.partition("::")[0] for each in mutate.MUTATIONS for word in each.suite if word.startswith("tests/")}
    assert [path for path in named if not (mutate.ROOT / path).is_file()] == []
