import os

from meshrun.files import scratch_in


def test_a_scratch_folder_is_swept_only_once_its_process_is_gone(tmp_path):
    (left := tmp_path / "left").mkdir()
    with scratch_in(tmp_path) as used:
        for folder in (left, used):
            os.utime(folder, (0, 0))
        with scratch_in(tmp_path):
            assert (left.exists(), used.exists()) == (False, True)
    assert not any(tmp_path.iterdir())
