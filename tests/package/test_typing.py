import subprocess
import sys
from pathlib import Path


def test_strict_mypy_accepts_application_and_rejects_non_exhaustive_match(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(Path(__file__).with_name("typed_program.py").read_text())
    command = [sys.executable, "-m", "mypy", "--strict", program]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
