import numpy as np
import pytest
import safetensors.numpy

from rlcore._base import checks, files, seeds, trees
from rlcore._base.checks import MistakeError, UsageError, UsageTypeError
from rlcore._persist import archive


@pytest.fixture
def path(tmp_path):
    archive.write(tmp_path / "file", "test", {"step": 1}, {"x": np.arange(8)})
    return tmp_path / "file"


def test_no_changed_or_missing_byte_goes_unnoticed(path):
    good = path.read_bytes()
    for at in range(len(good)):
        for damaged in (good[:at], good[:at] + bytes([good[at] ^ 0x10]) + good[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(UsageError):
                archive.read(path, "test")


def test_the_file_is_plain_safetensors_with_the_usual_permissions(path):
    state = {"a": np.ones(3, bool), "b": np.eye(2), "c": np.arange(3, dtype=np.uint16)}
    archive.write(path, "test", {}, state)
    assert trees.same(state, {name: safetensors.numpy.load_file(path)[name] for name in state})
    assert trees.same(state, archive.read(path, "test", mapped=True)[1])
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode


def test_kind_and_version_are_checked(path, monkeypatch):
    assert archive.read(path, "test")[0] == {"step": 1}
    with monkeypatch.context() as older:
        older.setattr(archive, "VERSION", 1)
        with pytest.raises(UsageError, match="version 3.*Upgrade"):
            archive.read(path, "test")
    with pytest.raises(UsageError, match="an rlcore test file"):
        archive.read(path, "agent")
    safetensors.numpy.save_file({"x": np.ones(1)}, path)
    with pytest.raises(archive.DamagedFileError, match="another program"):
        archive.read(path, "test")
    with pytest.raises(FileNotFoundError):
        archive.read(path.with_name("none"), "test")


def test_a_failed_write_leaves_the_old_file_and_no_scratch(path):
    good = path.read_bytes()
    with pytest.raises(UsageTypeError, match="object at x.0"):
        archive.write(path, "test", {}, {"x": [object()]})
    with pytest.raises(ZeroDivisionError), files.replacing(path) as scratch:
        scratch.write_text(f"{scratch.write_text('half')} {1 // 0}")
    assert path.read_bytes() == good and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "cp1252"]
)
def test_json_is_read_in_any_usual_encoding(tmp_path, encoding):
    (tmp_path / "a").write_bytes('{"é": 1}'.encode(encoding))
    assert files.read_json(tmp_path / "a") == {"é": 1}


def test_json_round_trip_and_errors(tmp_path):
    files.write_json(tmp_path / "new" / "a", {"a": [1]})
    assert files.read_json(tmp_path / "new" / "a") == {"a": [1]}
    (tmp_path / "b").write_text("{\n  oops")
    with pytest.raises(UsageError, match="line 2"):
        files.read_json(tmp_path / "b")


def test_counts_and_numbers():
    assert [repr(checks.count("n", value)) for value in (1, 1e3, np.int8(2))] == ["1", "1000", "2"]
    for value in (0, 1.5, True, "1", None, np.nan, np.inf):
        with pytest.raises(MistakeError, match="n must be a whole number"):
            checks.count("n", value)
    for value in (-0.1, 1.1, np.nan, "0"):
        with pytest.raises(MistakeError, match="p must be"):
            checks.number("p", value, 0, 1)
    assert checks.suggestion("cartpol", ["CartPole", "Taxi"]) == " Did you mean 'CartPole'?"


def test_derived_seeds_differ_by_seed_stream_and_key():
    derived = {seeds.derive(s, kind, k) for s in (0, 1) for kind in seeds.Stream for k in (0, 1)}
    assert len(derived) == 4 * len(seeds.Stream)


def test_trees():
    rows = [{"a": np.array([i, i + 0.5]), "b": (i,)} for i in range(3)]
    assert trees.same(trees.take(trees.stack(rows), 1), rows[1])
    assert not trees.same(rows[0], rows[1])
    assert not trees.has_nan([rows, np.array([np.inf, -np.inf])])
    assert trees.has_nan({"a": (np.full((9, 9), np.nan),)}) and trees.has_nan(np.array([np.nan]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["", "€ price,½,±\n", "T°\n", "Température;Débit\n1,5;été\n"])
def test_text_that_a_guess_by_statistics_gets_wrong_is_decoded(text, encoding):
    assert files.decode(text.encode(encoding)) == text


def test_text_in_another_encoding_is_refused():
    with pytest.raises(UsageError, match="log.csv is not text in UTF-8.*Save it as UTF-8"):
        files.decode("温度、流量".encode("shift_jis"), "log.csv")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("header", ["a,b", "T°,Débit", "温度,€"])
def test_utf_16_that_is_cut_within_a_letter_is_refused(header, encoding):
    with pytest.raises(UsageError, match="UTF-16.* as UTF-8"):
        files.decode(f"{header}\n1,2\n3,4\n".encode(encoding)[:-1])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_byte_order_mark_is_never_garbled(encoding):
    assert files.decode("T°,Débit\n1,2\n".encode(encoding)) == "T°,Débit\n1,2\n"
    for header in ("温度,流量", "€,Ω", "Температура,Клапан"):
        with pytest.raises(UsageError, match="UTF-16.* as UTF-8"):
            files.decode(f"{header}\n1,2\n".encode(encoding))


def test_a_byte_that_windows_1252_lacks_is_refused():
    with pytest.raises(UsageError, match="not text in UTF-8, UTF-16 or Windows-1252"):
        files.decode(b"T\x81,b\n1,2\n")
