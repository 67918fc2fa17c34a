"""`records-v1.jsonl` is what release 0.1 exported from `database-1.db`."""

import io
import shutil
from pathlib import Path

import kernelfarm as kf
import numpy as np
from pickles import observe, restricted
from read_files import records

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPORTED = (FIXTURES / "records-v1.jsonl").read_text()


def test_a_line_of_version_1_is_enough_to_rebuild_its_kernel():
    lines = records(EXPORTED)
    assert len(lines) == 4
    a, b = np.arange(32 * 16, dtype=np.float32).reshape(32, 16), np.ones((16, 48), np.float32)
    for line in lines:
        assert line["schedule"].workload.structural_hash == line["workload_hash"]
        np.testing.assert_array_equal(kf.build(line["schedule"])(a, b), a @ b)


def test_an_export_still_has_every_field_of_version_1(tmp_path):
    exported = io.StringIO()
    kf.Database(shutil.copy(FIXTURES / "database-1.db", tmp_path)).export(exported)
    expected = observe(records(EXPORTED))
    assert restricted(observe(records(exported.getvalue())), expected) == expected
