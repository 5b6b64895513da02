"""The parts that save a run's files, where the disk is full, has no hard links, or is shared with other runs."""

import errno
import os
from pathlib import Path

import folder_paths
import pytest

from comfy_sear.cli.arrivals import Arrivals
from comfy_sear.cli.scratch import scratch_in
from comfy_sear.headless.companion.delivery import Delivery
from comfy_sear.headless.companion.folder import Folder
from support.running import files


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files(folder)}


def fill(*arguments):
    """Writes a part of the last path among the arguments."""
    [path for path in arguments if isinstance(path, Path)][-1].write_text("part")
    raise OSError(errno.ENOSPC, "No space left on device")


def refuse(*arguments):
    raise PermissionError(errno.EPERM, "Operation not permitted")


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path, "a", tmp_path / "scratch")


@pytest.fixture
def output(tmp_path, monkeypatch):
    (output := tmp_path / "scratch/output").mkdir(parents=True)
    monkeypatch.setattr(folder_paths, "output_directory", str(output))
    return output


def test_a_full_disk_without_hard_links_loses_no_finished_file(folder, output, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr("shutil.copyfile", fill)
    delivery = Delivery(folder, output.parent)
    (output / "whole.bin").write_bytes(b"whole")
    delivery.sweep()
    (output / "half.bin").write_bytes(b"ha")
    delivery.spoil()
    assert not files(tmp_path / "a")
    assert delivery.end({}, failed=True) == {"saved": ["whole.bin"], "faults": []}
    assert contents(tmp_path) == {"a/whole.bin": b"whole"}


def test_a_file_that_is_written_anew_keeps_its_finished_version_meanwhile(folder, output, tmp_path):
    delivery, path = Delivery(folder, output.parent), output / "last.bin"
    path.write_bytes(b"one")
    delivery.finished(path)
    delivery.writing(path, anew=True)
    path.write_bytes(b"tw")
    assert contents(tmp_path / "a") == {"last.bin": b"one"}
    path.write_bytes(b"two")
    delivery.finished(path)
    assert contents(tmp_path / "a") == {"last.bin": b"two"}


def test_a_listed_file_that_is_missing_is_a_fault(folder, output):
    outputs = {"1": {"images": [{"filename": "lost.png", "type": "output"}]}}
    (fault,) = Delivery(folder, output.parent).end(outputs, failed=False)["faults"]
    assert fault.startswith("lost.png was not saved")


@pytest.mark.parametrize("links", [True, False])
def test_a_file_that_the_user_put_there_is_not_replaced(links, folder, tmp_path, monkeypatch):
    if not links:
        monkeypatch.setattr(os, "link", refuse)
    (folder.make() / "x.png").write_bytes(b"mine")
    (tmp_path / "source").write_bytes(b"new")
    folder.link_in("x.png", tmp_path / "source")
    assert contents(folder.path) == {"x.png": b"mine", "x-2.png": b"new"}


def test_a_ray_result_has_no_name_until_it_is_whole(folder, tmp_path, monkeypatch):
    def fill_and_look(*arguments):
        try:
            fill(*arguments)
        finally:
            seen.append(files(tmp_path / "a"))

    seen, arrivals = [], Arrivals(folder)
    monkeypatch.setattr(Path, "write_bytes", fill_and_look)
    for save in (arrivals.add, lambda files: arrivals.complete(files, failed=False)):
        with pytest.raises(OSError, match="No space"):
            save({"x.png": b"whole"})
    assert seen == [set(), set()] and not files(tmp_path)


@pytest.mark.parametrize("failed", [False, True])
def test_a_workflow_that_ray_ran_twice_is_delivered_once(failed, folder):
    arrivals = Arrivals(folder)
    arrivals.add({"same": b"1", "other": b"1", "random_a": b"1"})
    arrivals.add({"same": b"1", "random_b": b"1"})
    last = {"same": b"1", "other": b"2", "random_b": b"1"}
    arrivals.complete(last, failed)
    expected = last | ({"random_a": b"1"} if failed else {})
    assert contents(folder.path) == expected and [path.name for path in folder.saved] == list(expected)


def test_only_the_scratch_folders_of_runs_that_are_gone_are_deleted(tmp_path):
    others = [tmp_path / name for name in (".running-old.tmp", ".running-new.tmp", ".running-unknown")]
    for path in others:
        path.mkdir()
    with scratch_in(tmp_path, ".running-") as live:
        for path in (live, others[0], others[2]):
            os.utime(path, (0, 0))
        with scratch_in(tmp_path, ".running-") as second:
            assert set(tmp_path.iterdir()) == {live, second, *others[1:]}
