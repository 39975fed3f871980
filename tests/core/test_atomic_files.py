import pytest

from calrt_async.core.atomic_files import atomic_writer
from calrt_async.errors import InputError


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "out").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_writer(tmp_path / "out") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"out": b"old"}


def test_a_write_keeps_links_and_permissions(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    with atomic_writer(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "real").read_bytes() == b"new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", [".", "missing/out", "nul\0", "long" * 100])
def test_an_unwritable_path_is_an_input_error(tmp_path, name):
    with pytest.raises(InputError, match="cannot write"), atomic_writer(tmp_path / name):
        pass
