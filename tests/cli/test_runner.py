"""lowp-sycl test, perf, support and report, on real kernels. Faults are put in at the launch."""

import csv
import html.parser
import io
import json
import platform
import shlex
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from toolkit import conda_prefix, run_python

import lowp_sycl as lp
from lowp_sycl.check import cases, page, tensor_files, timing
from lowp_sycl.check.guards import Guarded
from lowp_sycl.cli.main import main
from lowp_sycl.ops.plan import Plan
from lowp_sycl.runtime.context import overridden

GELU = "GELU(type=f16,ne_a=[128,2,2,2],v=0)"
NEG = "NEG(type=f32,ne_a=[128,2,2,2],v=0)"
Q4_K = "QUANTIZE(type=f32,format=q4_k,ne=[2304,4,2,1],v=0)"
SMALL = ("--log2-elements", 12)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def run_json(cli):
    def run(*arguments, status=0):
        found, out, err = cli(*arguments, "--output", "json")
        run = json.loads(out)
        assert found == status, ([c for c in run["cases"] if c["status"] != "ok"][:3], err)
        return run

    return run


@pytest.fixture
def tamper(replan):
    """Lets a function rewrite each launch; it gets the real one, the name and the arguments."""
    real = Plan.launch

    def install(change):
        def launch(plan, name, items, **arguments):
            change(lambda name, arguments: real(plan, name, items, **arguments), name, arguments)

        replan(Plan, "launch", launch)

    return install


@pytest.fixture
def abs_for_neg(tamper):
    tamper(lambda launch, name, *rest: launch(name.replace("neg", "abs"), *rest))


@pytest.fixture
def ggml():
    return "--against", "ggml", "--ggml-library", conda_prefix("llama")


def test_the_console_shows_path_errors_and_a_count(cli):
    status, out, _ = cli("test", "-o", f"{GELU},neg", "-p", "type=f16")
    assert status == 0
    assert f"  {GELU}: OK [native, max ulp 0.5, NMSE " in out
    assert out.splitlines()[-1] == "5/5 tests passed, 0 not supported"


def test_each_kind_of_case_passes(run_json, device):
    ops = "SILU,ISNAN,DIV,SWIGLU_OAI,XIELU,BITCAST,FUSE,QUANTIZE,DEQUANTIZE,CPY"
    pattern = r"^type=f16,ne|add_bitcast|src=f16,type_dst=bf16|=f32,format=(uint4|mxfp4|q8_0)"
    run = run_json("test", "-o", ops, "-p", pattern, *(["-b", device] if device else []))
    assert {case["op"] for case in run["cases"]} == set(ops.split(","))
    assert run["summary"]["passed"] == len(run["cases"])


@pytest.mark.slow
def test_every_case_passes(run_json, device):
    run = run_json("test", "--exhaustive", *(["-b", device] if device else []))
    assert {case["op"] for case in run["cases"] if case["status"] != "ok"} <= {"HALF"}


def test_exhaustive_adds_cases(run_json):
    run = run_json("test", "-o", "GELU", "-p", "type=f16", "--exhaustive")
    assert run["cases"][-1]["name"] == "GELU(type=f16,exhaustive)"
    assert run["summary"]["passed"] == 5


def test_a_wrong_kernel_fails_and_its_command_repeats_it(cli, abs_for_neg):
    status, out, _ = cli("test", "-o", f"{NEG},{GELU}", "--seed", 7)
    assert status == 1
    assert f"{NEG}: FAIL" in out and f"{GELU}: OK" in out and "1/2 tests passed" in out
    detail = next(line for line in out.splitlines() if "the worst is at" in line)
    assert "input inf (0x7F800000), got inf (0x7F800000), expected -inf (0xFF800000)" in detail
    command = shlex.split(out.split("repeat: ")[1].splitlines()[0])
    status, again, _ = cli(*command[command.index("lowp-sycl") + 1 :])
    assert status == 1 and detail in again and "0/1 tests passed" in again


@pytest.mark.parametrize(("skip", "side"), [(1, "after"), (-1, "before")])
def test_a_write_outside_the_output_fails(run_json, tamper, skip, side):
    def shifted_first(launch, name, arguments):
        out = arguments["out"]
        launch(name, arguments | {"out": out.view(out.shape, out.strides, skip)})
        launch(name, arguments)

    tamper(shifted_first)
    (case,) = run_json("test", "-o", NEG, status=1)["cases"]
    assert f"guard bytes {side} the output" in case["reason"]
    assert case["max_ulp"] == 0


def test_kernels_that_write_nothing_fail(run_json, tamper):
    tamper(lambda *_: None)
    pattern = r"^type=f32,(ne|format=(int8|nvfp4|q4_0|q6_k))|op=add|add_silu"
    run = run_json("test", "-o", "ADD,HALF,FUSE,DEQUANTIZE,QUANTIZE", "-p", pattern, status=1)
    assert run["summary"]["failed"] == len(run["cases"])


def test_an_error_in_one_case_does_not_stop_the_run(run_json, tamper):
    def refuse_neg(launch, name, *rest):
        if "neg" in name:
            raise lp.DeviceError("the driver said no")
        launch(name, *rest)

    tamper(refuse_neg)
    first, second = run_json("test", "-o", f"{NEG},{GELU}", status=1)["cases"]
    assert first["reason"].endswith("DeviceError: the driver said no") and second["status"] == "ok"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "GELU,GLEU"], "called GLEU"),
        (["-o", ""], "-o is empty"),
        (["-p", "type=f17"], "no case matches"),
        (["-p", "ne=[1"], "bad regular expression"),
        (["-b", "no such device"], "nothing matches"),
        (["--against", "no such device"], "nothing matches"),
        (["--seed", "-1"], "is not from 0"),
        (["--against", "ggml", "--ggml-library", "tests"], "--ggml-library"),
        (["--against", "ggml", "--ggml-library", "README.md"], "not a usable CPU backend"),
        (["--input", "README.md"], "neither a .npy nor"),
        (["--input", "missing.npy"], "missing.npy"),
        (["--baseline", "README.md"], "is not valid JSON"),
    ],
)
def test_a_wrong_call_exits_2(cli, arguments, message):
    status, out, err = cli("test", *arguments)
    assert (status, out) == (2, "")
    assert message in err


def test_list_ops(cli):
    status, out, _ = cli("support", "--list-ops")
    assert status == 0
    assert {"GELU_ERF", "CLAMP", "CPY", "ADD", "HALF", "QUANTIZE"} <= set(out.split())


def test_raw_half(run_json, cli, pocl):
    assert run_json("test", "-o", "HALF")["summary"]["passed"] == 18
    status, out, err = cli("test", "-o", "HALF", "-b", pocl)
    assert status == 2 and "nothing ran" in err
    assert out.count("has no fp16 aspect]") == 18


def test_paths_and_require_native_on_a_device_without_fp16(run_json, pocl):
    def outcomes(mode, *flags, status=0):
        run = run_json(mode, "-o", f"{NEG},{GELU}", "-b", pocl, *flags, status=status)
        return [(case["status"], case["path"]) for case in run["cases"]]

    native = ("ok", "native")
    for mode in ("test", "support"):
        assert outcomes(mode) == [native, ("ok", "emulated")]
        assert outcomes(mode, "--require", "native", status=1) == [native, ("fail", "emulated")]
        with overridden(fp16="native"):
            assert outcomes(mode) == [native, ("not supported", None)]
            assert outcomes(mode, "--require", "native", status=1) == [native, ("fail", None)]


def test_support_launches_nothing(run_json, tamper):
    tamper(lambda *_: pytest.fail("a kernel was launched"))
    assert run_json("support")["summary"]["passed"] > 3000


def test_against_another_device(run_json, pocl, tamper):
    arguments = "test", "-o", f"{GELU},{NEG},HALF(op=add,values=normal)", "--against", pocl
    found = [(case["status"], case["reference"]) for case in run_json(*arguments)["cases"]]
    assert found == [("not supported", None), ("ok", pocl), ("ok", pocl)]
    wrong = iter(["neg", "abs"])
    tamper(lambda launch, name, *rest: launch(name.replace("neg", next(wrong)), *rest))
    assert run_json("test", "-o", NEG, "--against", pocl, status=1)["summary"]["failed"] == 1


def test_against_ggml(run_json, ggml):
    ops = "GELU,SILU,SGN,CLAMP,SCALE,XIELU,LEAKY_RELU,MUL,SWIGLU,SWIGLU_OAI,RINT,CPY"
    pattern = r"^type=(f16|f32|bf16),|src=f32,type_dst=b?f16"
    found = run_json("test", "-o", ops, "-p", pattern, *ggml)["cases"]
    assert {c["op"] for c in found if c["reference"] == "ggml"} == set(ops.split(",")) - {"RINT"}
    # ggml's sgn gives 0 for NaN.
    sgn = next(case for case in found if case["op"] == "SGN")
    assert sgn["status"] == "ok" and "differ from ggml" in sgn["note"]
    run = run_json("test", "-o", "QUANTIZE,DEQUANTIZE", "-p", "f32,format=q4_k", *ggml)
    assert {(case["reference"], case["max_ulp"]) for case in run["cases"]} == {("ggml", 0)}


def test_ggml_sees_a_wrong_kernel(run_json, monkeypatch, abs_for_neg):
    monkeypatch.setenv("LOWP_SYCL_GGML", str(conda_prefix("llama") / "lib/libggml-base.so"))
    (case,) = run_json("test", "-o", NEG, "--against", "ggml", status=1)["cases"]
    assert "over ggml's 1e-07" in case["reason"]


def test_ggml_formats_name_their_reference(run_json, cli, monkeypatch):
    names = ",".join([Q4_K, Q4_K.replace("q4_k", "q8_0"), "DE" + Q4_K.replace(",v=0", "")])

    def references(seed):
        found = run_json("test", "-o", names, "--seed", seed)["cases"]
        return [case["reference"] or case["status"] for case in found]

    assert references(0) == ["libggml's hash"] * 3
    assert references(1) == ["gguf", "round trip through gguf", "gguf"]
    assert "round trip" not in cli("test", "-o", names)[1]
    notice = "1 of these cases were judged by a round trip, not byte for byte (q4_k)"
    assert notice in cli("test", "-o", names, "--seed", 1)[1]
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert references(0) == ["libggml's hash"] * 3
    assert references(1) == [*["round trip on the device"] * 2, "not supported"]


@pytest.mark.parametrize("name", [Q4_K, "DE" + Q4_K.replace(",v=0", "")])
def test_one_wrong_bit_fails_without_gguf_or_libggml(run_json, monkeypatch, name):
    def read(guarded, output, real=Guarded.read):
        values = real(guarded, output)
        values.reshape(-1).view("u1")[20] ^= 1
        return values

    monkeypatch.setitem(sys.modules, "gguf", None)
    monkeypatch.setattr(Guarded, "read", read)
    (case,) = run_json("test", "-o", name, status=1)["cases"]
    assert "and libggml's is" in case["reason"]


def test_a_line_for_each_op(cli, abs_for_neg):
    status, out, _ = cli("test", "-o", "NEG,ABS", "-p", "type=f32", "--output", "ops")
    lines = [" ".join(line.split()) for line in out.splitlines()[2:] if line[0] != " "]
    assert status == 1 and out.count("FAIL") == out.count("repeat: ") == 1
    assert sorted(lines) == [
        f"{start} tests passed, 0 not supported" for start in ("4/8", "ABS 4/4", "NEG 0/4")
    ]


@pytest.mark.parametrize("stored", ["<f4", ">f4", "f8", "f2"])
def test_input_from_npy(run_json, tmp_path, stored):
    x = (np.arange(-96, 96).reshape(3, 64) / 8).astype(stored)
    np.save(tmp_path / "c.npy", x)
    np.save(tmp_path / "fortran.npy", np.asfortranarray(x))
    for name in ("c", "fortran"):
        (part,), _ = tensor_files.read_parts(tmp_path / f"{name}.npy")
        assert np.array_equal(part.values, x)
    run = run_json("test", "-o", "SILU,SWIGLU", "-p", "=f16", "--input", tmp_path / "c.npy")
    assert [c["name"] for c in run["cases"]] == [
        f"{op}(type=f16,input=c)" for op in ("SILU", "SWIGLU")
    ]


def test_input_from_safetensors(cli, run_json, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "PART_ELEMENTS", 64)
    path, x = tmp_path / "layer.safetensors", np.linspace(-4, 4, 96).reshape(3, 32)
    tensors = {
        "a,(b)\x1b": x.astype(ml_dtypes.bfloat16),
        "ids": np.arange(4),
        "mask": np.full(32, -np.inf, "f4"),
    }
    save_file(tensors, path)
    status, out, err = cli("test", "-o", "QUANTIZE", "-p", "q8_0", "--input", path)
    assert status == 0 and "ids" in err
    assert "input=mask): not supported [the tensor holds NaN or infinity" in out
    name = "QUANTIZE(type=bf16,format=q8_0,input=a%2C%28b%29%1B,part=1)"
    assert f"{name}: OK" in out and "2/2 tests passed" in out
    assert run_json("test", "-o", name, "--input", path)["summary"]["passed"] == 1


@pytest.mark.parametrize("content", [np.arange(3), np.zeros(0), np.array([{}]), None])
def test_input_with_no_values_is_refused(cli, tmp_path, content):
    path = tmp_path / "x.npy"
    np.save(path, np.zeros(100) if content is None else content)
    if content is None:
        path.write_bytes(path.read_bytes()[:200])
    status, _, err = cli("test", "--input", path)
    assert status == 2 and str(path) in err


def test_json_and_csv_record_the_run(run_json, cli):
    run = run_json("test", "-o", GELU, "--seed", 5)
    assert (run["version"], run["seed"]) == (1, 5)
    assert run["device"]["driver"] == lp.capabilities().driver
    (row,) = csv.DictReader(io.StringIO(cli("test", "-o", GELU, "--seed", 5, "--output", "csv")[1]))
    assert (row["name"], row["status"], row["path"]) == (GELU, "ok", "native")
    assert (
        row["hash"] == run["cases"][0]["hash"] != run_json("test", "-o", GELU)["cases"][0]["hash"]
    )


def test_baseline(run_json, cli, tmp_path, pocl, request):
    old, path = run_json("test", "-o", f"{NEG},{GELU}", "--seed", 9), tmp_path / "old.json"
    arguments = "test", "-o", f"{NEG},{GELU}", "--baseline", path

    def regressions(*flags, status=1):
        run = run_json(*arguments, *flags, status=status)
        return [(case["regression"] or "").split(":")[0] for case in run["cases"]]

    path.write_text(json.dumps(old), encoding="utf-16")
    assert regressions(status=0) == ["", ""]
    assert regressions("-b", pocl) == ["", "lost support"]
    with overridden(fp16="native"):
        assert regressions("-b", pocl) == ["", "lost support"]
    old["cases"][1]["hash"] = "0" * 16
    path.write_text(json.dumps(old))
    assert regressions() == ["", "changed output"]
    status, out, _ = cli(*arguments, "--seed", 1)
    assert status == 0 and "2 had other inputs" in out
    request.getfixturevalue("abs_for_neg")
    assert regressions()[0] == "new failure"
    assert f"Since the baseline, {NEG}: new failure" in cli(*arguments)[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"mode": "perf"}, "from `perf`"),
        ({"format": None}, "not the output of a run"),
        ({"seed": "0"}, '"seed"'),
        ({"cases": [7]}, "case 0"),
        ({"cases": []}, "none of these cases"),
    ],
)
def test_an_unusable_baseline_is_refused(run_json, cli, tmp_path, change, message):
    path = tmp_path / "old.json"
    path.write_text(json.dumps({**run_json("test", "-o", NEG), **change}))
    status, out, err = cli("test", "-o", NEG, "--baseline", path)
    assert (status, out) == (2, "") and message in err


def test_perf_and_slowdowns(run_json, tmp_path):
    arguments = "perf", "-o", "ADD", "-p", "type=f16", *SMALL
    old, path = run_json(*arguments), tmp_path / "old.json"
    (case,) = old["cases"]
    assert (case["elements"], case["bytes"]) == (4096, 3 * 2 * 4096)
    assert 0 < case["best_seconds"] <= case["seconds"] and old["copy_bytes_per_second"] > 0
    for seconds, status in ((1e3, 0), (1e-12, 1)):
        case["seconds"] = seconds
        path.write_text(json.dumps(old))
        (new,) = run_json(*arguments, "--baseline", path, status=status)["cases"]
        assert (new["regression"] or "").startswith("slowdown") == bool(status)


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_report(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_TOTAL_SECONDS", 0)
    path = tmp_path / "report.html"
    pattern = r"^type=f16,ne|src=f32,type_dst=f16|f32,format=q8_0|add_bitcast"
    assert cli("report", path, "-o", "GELU,CPY,QUANTIZE,FUSE", "-p", pattern, *SMALL)[0] == 0
    found = Page(path)
    assert found.tags.count("svg") == 5  # One of speeds for each op, and GELU's errors.
    assert not {"src", "href"} & found.attributes and "script" not in found.tags
    assert GELU in found.text and lp.capabilities().name in found.text and "of copy" in found.text


def test_a_report_says_what_it_covers(cli, tmp_path, monkeypatch):
    path, total = tmp_path / "report.html", len(cases.standard())
    assert cli("report", path, "-o", NEG, *SMALL)[0] == 0
    text = Page(path).text
    assert str(tmp_path) not in text
    assert f"lowp-sycl report report.html -o '{NEG}' --log2-elements 12" in text
    assert f"1 of all {total:,} cases ran (0%)" in text and "A partial check" in text
    assert platform.release() in text and platform.python_version() in text
    assert "Self-check: passed" in text and "is no failure" in text
    assert "<td></td>" not in path.read_text()
    standard, timed = cases.standard()[20:21], cases.timed(4096)[:1]
    monkeypatch.setattr(cases, "standard", lambda: list(standard))
    monkeypatch.setattr(cases, "timed", lambda elements: timed)
    assert cli("report", path, *SMALL)[0] == 0
    assert "Every case ran and passed" in Page(path).text


def test_a_report_takes_baselines_a_rival_and_exhaustive(run_json, cli, tmp_path, pocl):
    chosen = "-o", "NEG", "-p", "type=bf16"
    old = {
        "test": run_json("test", *chosen, "--seed", 3),
        "perf": run_json("perf", *chosen, *SMALL),
    }
    old["test"]["cases"][0]["hash"], old["perf"]["cases"][0]["seconds"] = "0" * 16, 1e-12
    flags = [*chosen, *SMALL, "--exhaustive", "--against", pocl]
    for mode, run in old.items():
        (tmp_path / mode).write_text(json.dumps(run))
        flags += "--baseline", tmp_path / mode
    path = tmp_path / "report.html"
    assert cli("report", path, *flags)[0] == 1
    text = Page(path).text
    for words in "Faults were found", "changed output", "slowdown: ", "seed 3", "bf16,exhaustive)":
        assert words in text
    assert f"compared with{lp.capabilities(pocl).name}" in text
    assert "two runs are from `test`" in cli("report", path, *flags, *flags[-4:-2])[2]
    assert "is the input" in cli("report", tmp_path / "test", *flags, "--force")[2]


def test_a_baselines_text_never_reaches_a_terminal_raw(run_json, cli, tmp_path):
    old, path, page = run_json("test", "-o", NEG), tmp_path / "old.json", tmp_path / "report.html"
    evil = "\x1b[2J\x9b\ud800<script>"
    old["device"].update(name=evil, driver=evil)
    old["cases"][0]["hash"] = evil
    outputs = [("test", "--output", form) for form in ("console", "ops", "csv", "json")]
    for run in old, {**old, "mode": evil}:
        path.write_text(json.dumps(run))
        for command in *outputs, ("report", page, *SMALL):
            status, out, err = cli(*command, "-o", NEG, "--baseline", path)
            assert status == (1 if run is old else 2)
            assert "\\x1b[2J" in out + err and not {"\x1b", "\x9b"} & set(out + err)
    assert "script" not in Page(page).tags and "\x1b" not in page.read_text()


def test_a_report_shows_failures_as_text(cli, tmp_path, tamper):
    def refuse_neg(launch, name, *rest):
        if "neg" in name:
            raise lp.DeviceError("<script>&")
        launch(name, *rest)

    tamper(refuse_neg)
    path = tmp_path / "report.html"
    assert cli("report", path, "-o", "NEG", *SMALL)[0] == 1
    found = Page(path)
    assert "script" not in found.tags and "<script>&" in found.text
    assert "lowp-sycl test" in found.text


def test_a_report_replaces_only_a_report(cli, tmp_path):
    path = tmp_path / "notes.html"
    path.write_text("mine")
    arguments = "report", path, "-o", NEG, *SMALL
    assert cli(*arguments)[0] == 2 and path.read_text() == "mine"
    assert cli(*arguments, "--force")[0] == 0 and path.read_text().startswith(page.OPENING)
    assert cli(*arguments)[0] == 0
    assert list(tmp_path.iterdir()) == [path]


def test_devices(cli, pocl):
    found = json.loads(cli("devices", "--json")[1])
    assert [device["name"] for device in found] == [caps.name for caps in lp.devices()]
    assert [device["default"] for device in found] == [True] + [False] * (len(found) - 1)
    without = next(device for device in found if device["filter_string"] == pocl)
    assert (without["fp16"], without["float16_path"]) == (False, "emulated")
    status, out, _ = cli("devices")
    assert status == 0 and "(default)" in out and max(map(len, out.splitlines())) < 200


def test_no_device_names_the_remedy():
    done = run_python("-m", "lowp_sycl", "devices", ONEAPI_DEVICE_SELECTOR="!*:*")
    assert done.returncode == 2 and "intel-opencl" in done.stderr


def test_limits(cli):
    status, out, _ = cli("limits", "float8_e5m2")
    rows = {name: rest for name, *rest in map(str.split, out.splitlines())}
    assert status == 0
    assert rows["max"] == ["57344.0", "0x7B"] and rows["quiet_nan"] == ["nan", "0x7F"]
    assert rows["signaling_nan"] == ["none"] and rows["min_exponent"] == ["-13"]
    assert {"float16", "float4_e2m1fn", "0x7BFF"} <= set(cli("limits")[1].split())
    assert cli("limits", "float7")[0] == 2


@pytest.mark.parametrize("pattern", ["(", "a{99999999999999999999}", "blk.[[:digit:]]"])
def test_a_pattern_that_python_cannot_read_is_refused(cli, pattern, tmp_path):
    (source := tmp_path / "in.gguf").touch()
    quantize = "quantize", source, "out.gguf", "q8_0", "--tensor-type", f"{pattern}=q4_0"
    for command in quantize, ("test", "-p", pattern):
        status, _, err = cli(*command)
        assert status == 2 and "bad regular expression" in err


def test_a_damaged_npy_header_is_one_line(cli, tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, np.ones(4, "f4"))
    path.write_bytes(path.read_bytes().replace(b")", b" "))
    status, _, err = cli("test", "--input", path)
    assert status == 2 and "no array of numbers" in err


def test_tiny_blocks_of_an_input_are_no_failure(run_json, tmp_path):
    np.save(tmp_path / "x.npy", np.outer([1e-39, 2.0**-125, 1], np.linspace(-1, 1, 32)))
    run = run_json("test", "--input", tmp_path / "x.npy", "-o", "QUANTIZE", "-p", "ggml_mxfp4")
    assert run["summary"]["passed"] == 1


def test_a_report_that_is_killed_leaves_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "lowp_sycl.cli.commands.report._run_all", lambda *_: signal.raise_signal(signal.SIGTERM)
    )
    status, _, err = cli("report", tmp_path / "report.html", "-o", NEG)
    assert status == 130 and "was not written" in err
    assert not list(tmp_path.iterdir())


def test_quantize_starts_without_the_runner():
    script = (
        "import sys; from lowp_sycl.cli.main import main; "
        "main(['quantize', 'absent.gguf', 'out.gguf', 'q8_0']); "
        "print({'lowp_sycl.check', 'mpmath', 'matplotlib'} & sys.modules.keys())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "absent.gguf" in done.stderr and done.stdout == "set()\n"


def test_text_that_a_terminal_cannot_show_is_escaped(cli, tmp_path):
    assert "\x1b" not in cli("devices", "\x1b[31m")[2]
    run = json.loads(cli("test", "-o", NEG, "--output", "json")[1])
    run["device"]["name"] = "Arc\N{TRADE MARK SIGN}"
    (tmp_path / "old.json").write_text(json.dumps(run))
    command = "-m", "lowp_sycl", "test", "-o", NEG, "--baseline", tmp_path / "old.json"
    done = run_python(*command, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert done.returncode == 0 and "Arc\\u2122" in done.stdout, done.stderr
