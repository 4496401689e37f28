"""A real model through the GPU's own modules."""

import sys

import pytest
from model_files import quantized_smollm2
from toolkit import run_python

pytestmark = pytest.mark.rig

#: Of 100 tokens.
PROMPT = (
    "Anna had planned her journey through Europe for almost a year. She began in Lisbon, where "
    "she rode the old yellow trams, and went on to Madrid to see the paintings. A night train took "
    "her along the coast to Rome, the capital of Italy, and after a week she crossed the Alps to "
    "Berlin, the capital of Germany. She had kept the best for last. On a bright morning in May, "
    "she finally saw the Eiffel Tower, and knew that she was in the city of"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return quantized_smollm2(tmp_path_factory.mktemp("smollm2"))[1]


def test_smollm2_in_q4_k_m_writes_the_cpu_devices_text(model):
    command = "examples/generate.py", model, "--tokens", "4"
    emulated = run_python("tools/emulate.py", "--", sys.executable, *command)
    assert emulated.returncode == 0, emulated.stderr
    assert emulated.stdout.startswith("The capital of France is Paris")
    assert emulated.stdout == run_python(*command).stdout


@pytest.mark.parametrize(("width", "dtype"), [(8, "float16"), (16, "float16"), (16, "bfloat16")])
def test_smollm2_reads_a_prompt_on_the_matrix_units(model, width, dtype, tmp_path):
    command = "examples/generate.py", model, "--prompt", PROMPT, "--tokens", "6", "--dtype", dtype
    emulator = "tools/emulate.py", "--matrix-units", width, "--", sys.executable
    emulated = run_python(*emulator, *command, LOWP_RIG_LAUNCHES=str(tmp_path / "launches"))
    assert emulated.returncode == 0 and "self-check" not in emulated.stderr, emulated.stderr
    assert emulated.stdout.startswith(f"{PROMPT} Paris")
    assert emulated.stdout == run_python(*command).stdout
    launches = (tmp_path / "launches").read_text().split()
    for op, in_a_layer in ("linear", 4), ("attention", 1):
        count = sum(f"_{op}_" in name and f"_xmx{width}_" in name for name in launches)
        assert count >= 30 * in_a_layer
