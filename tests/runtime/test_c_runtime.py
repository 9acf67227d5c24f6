import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from support import require

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("sanitizers", ["", "address,undefined", "thread"])
def test_the_c_tests_pass(sanitizers):
    require(shutil.which("cmake"), "CMake")
    # Older sanitizers crash at random under a wide address-space randomisation.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode:
        fixed_addresses = []
    for command in (
        ["cmake", "-S", ROOT, "-B", ".", f"-DQCOMPILE_SANITIZE={sanitizers}"],
        ["cmake", "--build", "."],
        [*fixed_addresses, "ctest", "--output-on-failure", "--no-tests=error", "--timeout", "120"],
    ):
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
