"""`tensorlike fix` on files as people save them."""

import codecs
import os
import shutil
import subprocess
import sys

import pytest

pytest.importorskip("libcst")

BEFORE = 'import torch\n\n\ndef f(x: torch.Tensor):  # é\n    assert x.ndim == 2, "é"\n    return x\n'
AFTER = "import tensorlike as tl\n" + BEFORE.replace(
    'assert x.ndim == 2, "é"', 'tl.assert_rank(x, 2, message="é")'
)

SAVED = {
    "utf-8": str.encode,
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "mixed": lambda text: text.replace("# é\n", "# é\r\n").encode(),
    "latin-1": lambda text: ("# coding: latin-1\n" + text).encode("latin-1"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "form feed": lambda text: text.replace("\n\n\n", "\n\f\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


def test_a_diff_then_a_write_then_nothing(command, write):
    path = write("pkg/model.py", BEFORE)
    status, out, err = command("fix", "pkg")
    assert status == 1
    assert out.startswith("--- a/pkg/model.py\n+++ b/pkg/model.py\n")
    assert '+    tl.assert_rank(x, 2, message="é")\n' in out
    assert "\x1b" not in out + err
    assert "Would convert 1 check in 1 of 1 file" in err
    assert path.read_text("utf-8") == BEFORE
    assert command("fix", "--write", "pkg", path)[:2] == (0, "")
    assert path.read_text("utf-8") == AFTER
    assert command("fix", "pkg")[:2] == (0, "")


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_line_ends_and_encoding_stay(command, write, saved):
    path = write("model.py", saved(BEFORE))
    assert command("fix", "--write", path).status == 0
    assert path.read_bytes() == saved(AFTER)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_git_applies_the_diff(command, write, saved):
    path = write("my model.py", saved(BEFORE))
    diff = command("fix", path).out.encode(errors="surrogateescape")
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=diff, check=True)
    assert path.read_bytes() == saved(AFTER)


def test_a_character_that_the_encoding_lacks_stays_an_escape(command, write):
    path = write("model.py", SAVED["latin-1"](BEFORE.replace('"é"', r'"\u2713"')))
    command("fix", "--write", path)
    assert rb'message="\u2713"' in path.read_bytes()


@pytest.mark.parametrize("broken", [b"def f(:\n", b"\xff\xfe#\x00", b"x = '\xe9'\n", b"# coding: none\n"])
def test_a_file_that_does_not_parse_is_reported_and_skipped(command, write, broken):
    bad, good = write("bad.py", broken), write("good.py", BEFORE)
    status, _, err = command("fix", "--write", ".")
    assert status == 1
    assert err.startswith("bad.py:") and "skipped" in err.splitlines()[0]
    assert (bad.read_bytes(), good.read_text("utf-8")) == (broken, AFTER)


def test_modes_and_links_stay(command, write, tmp_path):
    script, locked = write("script.py", BEFORE), write("locked.py", BEFORE)
    script.chmod(0o751)
    locked.chmod(0o444)
    (tmp_path / "link.py").symlink_to(script)
    status, _, err = command("fix", "--write", "link.py", "locked.py")
    assert status == 1 and "locked.py: skipped: it is read-only" in err
    assert (script.read_text("utf-8"), script.stat().st_mode & 0o777) == (AFTER, 0o751)
    assert (tmp_path / "link.py").is_symlink()
    assert locked.read_text("utf-8") == BEFORE


def test_a_failed_write_leaves_the_file_whole(command, write, tmp_path, monkeypatch):
    path = write("model.py", BEFORE)

    def full(_descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    status, _, err = command("fix", "--write", ".")
    assert status == 1 and "No space left" in err and "Converted 0 checks" in err
    assert list(tmp_path.iterdir()) == [path] and path.read_text("utf-8") == BEFORE


def test_other_peoples_code_is_not_entered(command, write, tmp_path):
    others = [
        write(f"{folder}/a.py", BEFORE) for folder in ("src/env", "src/.tox", "src/x/site-packages", "far")
    ]
    write("src/env/pyvenv.cfg", "")
    (tmp_path / "src/far.py").symlink_to(others[-1])
    write("src/mine.py", BEFORE)
    assert "1 check in 1 of 1 file" in command("fix", "--write", "src").err
    assert {path.read_text("utf-8") for path in others} == {BEFORE}


def test_a_large_tree_shows_progress(command, write):
    for number in range(100):
        write(f"m{number}.py", "")
    assert "Read 50 of 100 files\n" in command("fix", ".").err


def test_what_is_left_alone_is_listed_but_fails_nothing(command, write):
    write("model.py", BEFORE.replace('"é"', "why(x)"))
    status, _, err = command("fix", "model.py")
    assert status == 0 and err.startswith("model.py:5: left alone: its message would compute `why(x)`")


def test_a_missing_path_is_misuse_and_nothing_is_written(command, write):
    path = write("model.py", BEFORE)
    assert command("fix", "--write", path, "gone") == (
        2,
        "",
        "tensorlike fix: error: no such file or directory: gone\n",
    )
    assert path.read_text("utf-8") == BEFORE


def test_without_libcst(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "libcst", None)
    assert command("fix", ".") == (
        2,
        "",
        "tensorlike fix: error: fix needs LibCST: pip install libcst\n",
    )


def test_a_file_that_cannot_be_written_back_as_it_was_is_skipped(command, write):
    path = write("model.py", BEFORE.replace("\n", "\r").encode())
    status, _, err = command("fix", "--write", path)
    assert status == 1 and "cannot keep its line ends" in err
    assert b"assert x.ndim" in path.read_bytes()
