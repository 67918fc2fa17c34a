import subprocess
import sys

import kernelfarm as kf
import pytest


@pytest.mark.parametrize("name", kf.__all__)
def test_every_public_name_resolves(name):
    assert getattr(kf, name) is not None


def test_tuning_loads_neither_ray_nor_ml_dtypes_unasked():
    script = "import sys, kernelfarm as kf; kf.tune(kf.ops.softmax(8, 8), trials=1); print(*sys.modules)"
    assert not {"ray", "ml_dtypes"} & set(
        subprocess.check_output([sys.executable, "-c", script], text=True).split()
    )


def test_importing_the_package_loads_no_heavy_library():
    script = "import sys, kernelfarm; print({'numpy', 'grpc', 'llvmlite', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
