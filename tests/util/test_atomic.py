"""Files are replaced whole or not at all."""

import pytest

from builder._util.atomic import replacing


def write(path, text, fail=False):
    with replacing(path) as temporary:
        temporary.write_text(text)
        temporary.chmod(0o600)  # as writers with a temporary file of their own leave it
        if fail:
            raise KeyboardInterrupt


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write(tmp_path / "a", "old")
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "a", "new", fail=True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_permissions_and_links_are_as_with_open(tmp_path):
    plain, ours, link = tmp_path / "plain", tmp_path / "ours", tmp_path / "link"
    plain.write_text("")
    write(ours, "first")
    assert ours.stat().st_mode == plain.stat().st_mode
    ours.chmod(0o640)
    link.symlink_to(ours)
    write(link, "second")
    assert (ours.read_text(), ours.stat().st_mode & 0o777, link.is_symlink()) == ("second", 0o640, True)


def test_a_missing_folder_is_reported_under_the_callers_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere.a'"):
        write(tmp_path / "nowhere" / "a", "")
