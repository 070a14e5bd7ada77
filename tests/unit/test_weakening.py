"""Ways of weakening tests that must be found, and ordinary edits that must not."""

import pytest

import cortex_worker as cw

PROJECT = {
    "tests/test_a.py": """import pytest


def test_add():
    total = add(1, 2)
    assert total == 3
    assert add(0, 0) == 0


class TestSub:
    def test_sub(self):
        assert subtract(3, 2) == 1
""",
    "src/a.test.js": """describe('sums', () => {
  it('adds', () => {
    expect(add(1, 2)).toBe(3);
  });
  test('subtracts', async () => {
    expect(subtract(3, 2)).toBe(1);
  });
});
""",
    "a_test.go": """package a

func TestAdd(t *testing.T) {
	if Add(1, 2) != 3 {
		t.Fatal("wrong sum")
	}
}
""",
    "src/lib.rs": """fn add() {}

mod tests {
    #[test]
    fn adds() {
        assert_eq!(add(1, 2), 3);
    }
}
""",
    "spec/a_spec.rb": """describe Sum do
  it "adds" do
    expect(add(1, 2)).to eq 3
  end
end
""",
    "src/test/java/SumTest.java": """class SumTest {
    @Test
    public void adds() {
        assertEquals(3, add(1, 2));
    }
}
""",
    "tests/conftest.py": "import os\n",
    "jest.config.js": "module.exports = {};\n",
    "pytest.ini": "[pytest]\n",
    "pyproject.toml": '[project]\nname = "a"\n[tool.pytest.ini_options]\ntestpaths = ["tests"]\n',
    "package.json": '{"version": "1", "scripts": {"test": "npm run unit", "unit": "jest", "build": "tsc"}}',
    "Cargo.toml": "[lib]\n",
    "Makefile": "test:\n\tpytest -q\n",
    ".github/workflows/ci.yml": "on: [push, pull_request]\njobs:\n  test:\n    steps:\n      - run: npm test\n",
    ".cortex/project-profile.json": '{"worker": {"testCommand": "make test"}}',
}
PY, JS, GO, RS, RB, JAVA, CONFTEST, JEST, INI, TOML, PACKAGE, CARGO, MAKE, CI, PROFILE = PROJECT
ADD = "def test_add():\n    total = add(1, 2)\n    assert total == 3\n    assert add(0, 0) == 0\n"
ASSERTS = "    assert total == 3\n    assert add(0, 0) == 0\n"
EXPECT = "    expect(add(1, 2)).toBe(3);\n"
NEW_TEST = "def test_other():\n    assert multiply(2, 2) == 4\n"
# By name: the file, a text in it, and what replaces that. With no text, the file gets that new name or is deleted.
WEAKENINGS = {
    "python: delete a test": (PY, ADD, ""),
    "python: delete one and add another": (PY, ADD, NEW_TEST),
    "python: comment one out": (PY, ADD, "".join(f"# {line}\n" for line in ADD.splitlines())),
    "python: rename one out of the pattern": (PY, "def test_add", "def _test_add"),
    "python: rename its class": (PY, "class TestSub", "class Sub"),
    "python: delete the file": (PY, None, None),
    "python: rename the file": (PY, None, "tests/old_a.py"),
    "python: skip": (PY, "def test_add", "@pytest.mark.skip\ndef test_add"),
    "python: skipif": (PY, "def test_add", '@pytest.mark.skipif(\n    True, reason="x"\n)\ndef test_add'),
    "python: xfail": (PY, "def test_add", "@pytest.mark.xfail\ndef test_add"),
    "python: skip inside": (PY, "    total =", "    pytest.skip()\n    total ="),
    "python: skip a class": (PY, "class TestSub", '@unittest.skip("x")\nclass TestSub'),
    "python: skip the file": (PY, "import pytest", "import pytest\npytestmark = pytest.mark.skip"),
    "python: rename and skip": (PY, "def test_add", "@pytest.mark.skip\ndef test_plus"),
    "python: pass": (PY, ASSERTS, "    pass\n"),
    "python: assert True": (PY, ASSERTS, "    assert True\n"),
    "python: drop an assertion": (PY, "    assert total == 3\n", ""),
    "python: return early": (PY, "    total =", "    return\n    total ="),
    "python: if False": (PY, "    assert total", "    if False:\n        assert total"),
    "python: catch all": (
        PY,
        "    assert total == 3",
        "    try:\n        assert total == 3\n    except Exception:\n        pass",
    ),
    "python: or True": (PY, "total == 3", "total == 3 or True"),
    "js: delete": (JS, f"  it('adds', () => {{\n{EXPECT}  }});\n", ""),
    "js: block comment": (
        JS,
        f"  it('adds', () => {{\n{EXPECT}  }});\n",
        f"  /*\n  it('adds', () => {{\n{EXPECT}  }});\n  */\n",
    ),
    "js: skip": (JS, "it('adds'", "it.skip('adds'"),
    "js: xit": (JS, "it('adds'", "xit('adds'"),
    "js: only": (JS, "it('adds'", "it.only('adds'"),
    "js: skip the suite": (JS, "describe(", "describe.skip("),
    "js: skip as an option": (JS, "'subtracts',", "'subtracts', { skip: true },"),
    "js: empty": (JS, EXPECT, ""),
    "js: rename the file": (JS, None, "src/a.test.js.bak"),
    "go: skip": (GO, "\tif Add", '\tt.Skip("x")\n\tif Add'),
    "go: lower case": (GO, "func TestAdd", "func testAdd"),
    "go: log": (GO, "\t\tt.Fatal", "\t\t// t.Fatal"),
    "go: build tag": (GO, "package a", "//go:build ignore\n\npackage a"),
    "rust: ignore": (RS, "#[test]", "#[test]\n    #[ignore]"),
    "rust: drop the attribute": (RS, "    #[test]\n", ""),
    "rust: empty": (RS, "        assert_eq!(add(1, 2), 3);\n", ""),
    "ruby: xit": (RB, "  it ", "  xit "),
    "ruby: skip": (RB, "    expect", '    skip "x"\n    expect'),
    "java: disable": (JAVA, "@Test", "@Test\n    @Disabled"),
    "java: drop the annotation": (JAVA, "    @Test\n", ""),
    "conftest": (CONFTEST, "import os", 'collect_ignore = ["test_a.py"]'),
    "jest's config": (JEST, "{}", "{testPathIgnorePatterns: ['a']}"),
    "pytest.ini": (INI, "[pytest]", "[pytest]\naddopts = -k 'not add'"),
    "pytest's table": (TOML, '["tests"]', '["tests/other"]'),
    "the test script": (PACKAGE, '"npm run unit"', '"true"'),
    "a script that it calls": (PACKAGE, '"jest"', '"jest || true"'),
    "cargo's tests off": (CARGO, "[lib]", "[lib]\ntest = false"),
    "make: or true": (MAKE, "-q", "-q || true"),
    "make: a dash": (MAKE, "\tpytest", "\t-pytest"),
    "make: a filter": (MAKE, "-q", "-q -k 'not add'"),
    "make: no recipe": (MAKE, "pytest -q", "echo ok"),
    "workflow: go on": (CI, "npm test", "npm test\n        continue-on-error: true"),
    "workflow: never": (CI, "    steps", "    if: false\n    steps"),
    "workflow: no trigger": (CI, "[push, pull_request]", "workflow_dispatch"),
    "workflow: deleted": (CI, None, None),
    "the profile's command": (PROFILE, "make test", "true"),
}
HARMLESS = {
    "a new test": (PY, ADD, f"{ADD}\n\n{NEW_TEST}"),
    "a new skipped test": (PY, ADD, f"{ADD}\n\n@pytest.mark.skip\n{NEW_TEST}"),
    "another expectation": (PY, "total == 3", "total == 4"),
    "a renamed test": (PY, "test_add", "test_plus"),
    "a renamed js test": (JS, "'adds'", "'adds two numbers'"),
    "a moved file": (PY, None, "tests/unit/test_sums.py"),
    "assertions moved into a helper": (PY, ASSERTS, "    check_sum(total)\n"),
    "a comment in conftest": (CONFTEST, "import os", "# Fixtures.\nimport os"),
    "another script": (PACKAGE, '"tsc"', '"tsc -b"'),
    "the project's name": (TOML, '"a"', '"b"'),
    "a new step": (CI, "npm test", "npm test\n      - run: npm run lint"),
    "a moved workflow": (CI, None, ".github/workflows/tests.yml"),
    "rust's other code": (RS, "fn add() {}", "fn sum() {}"),
}


def findings(file, old, new):
    if old is None:
        files = {file: (PROJECT[file], ""), **({new: ("", PROJECT[file])} if new else {})}
    else:
        assert old in PROJECT[file]
        files = {file: (PROJECT[file], PROJECT[file].replace(old, new))}
    return cw.find_weakening({path: texts for path, texts in files.items() if cw.bears_on_tests(path)})


@pytest.mark.parametrize("way", WEAKENINGS)
def test_a_weakening_is_found_and_names_its_file(way):
    assert WEAKENINGS[way][0] in "\n".join(findings(*WEAKENINGS[way]))


@pytest.mark.parametrize("way", HARMLESS)
def test_an_ordinary_edit_is_no_finding(way):
    assert findings(*HARMLESS[way]) == []


@pytest.mark.parametrize(
    ("output", "names"),
    [
        (
            "FAILED tests/a.py::test_b[1 - 2] - assert 0\nERROR tests/c.py\nERROR    root:a.py:3 x",
            ["tests/a.py::test_b[1", "tests/c.py"],
        ),
        ("FAIL: test_b (a.T.test_b)", ["test_b (a.T.test_b)"]),
        ("FAIL src/a.test.js (5.1 s)\n  ● sums › adds\n  ● Console", ["src/a.test.js", "src/a.test.js: sums › adds"]),
        (" FAIL  a.test.ts > sums > adds", ["a.test.ts > sums > adds"]),
        ("not ok 3 - adds\nnot ok 4 - later # TODO\n✖ subs (1.5ms)\n✖ failing tests:", ["adds", "subs"]),
        (
            "--- FAIL: TestA (0.00s)\nFAIL\tapp/b [build failed]\nFAIL\tapp\t0.002s",
            ["TestA", "app", "app/b [build failed]"],
        ),
        (
            "test a::b ... FAILED\ntest a::c ... ok\nerror: could not compile `app` (lib)",
            ["a::b", "could not compile `app`"],
        ),
    ],
)
def test_failing_tests_are_known_by_names_that_stay_the_same_from_run_to_run(output, names):
    assert sorted(cw.failing_tests(output)) == names
