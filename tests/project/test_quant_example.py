"""The example of an MLP block on quantized weights, with the real model."""

from toolkit import run_python


def test_quantized_mlp():
    result = run_python("examples/quantized_mlp.py", PYTHONPATH=".")
    assert result.returncode == 0, result.stderr
    header, *tokens = result.stdout.split("\n\n")[1].splitlines()
    assert header.split()[-2:] == ["int8", "float8_e4m3fn"] and len(tokens) == 9
    for line in tokens:
        int8_db, fp8_db = map(float, line.split()[1:])
        # A weight keeps about 40 dB in int8 and 31 dB in e4m3, and three of them are in a row.
        assert 20 < fp8_db < int8_db < 60
