"""The manual's code runs, and its tables agree with the product."""

import re
import shlex
import subprocess
import sys

import pytest
from checkpoints import save_with_tokenizer, tiny_llama, write_f16, write_text
from model_files import lowp
from toolkit import ROOT, run_python

import lowp_sycl as lp
from lowp_sycl.dtypes.formats import DTYPES
from lowp_sycl.ops.table import OPS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
NOTES = [ROOT / "tools" / "README.md", ROOT / "sycl_src" / "README.md"]
GUIDES = ("ops", "device", "judge", "fast")


def code_in(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


@pytest.mark.parametrize("page", ["README", *(f"docs/guides/{k}" for k in GUIDES)])
def test_a_guides_code_prints_what_it_says(page, capsys):
    code = code_in(f"{page}.md", "python")
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^print\(.*\)  # (.*)$", code, re.M)


def run_commands(text):
    commands = [shlex.split(line, comments=True) for line in text.splitlines() if line]
    assert commands and [lowp(*words[1:]) for words in commands] == [0] * len(commands)


@pytest.mark.parametrize("guide", ["device", "judge"])
def test_a_guides_commands_succeed(guide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A backend's folder goes on the path, where this file would hide the package of that name.
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "kernels.py").write_text(code_in("docs/guides/judge.md", "py"))
    run_commands(code_in(f"docs/guides/{guide}.md", "sh"))


def test_the_guide_to_models_on_a_tiny_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny_llama(num_hidden_layers=2, max_position_embeddings=64)
    folder = save_with_tokenizer(model, tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    write_f16(folder, tmp_path / "f16.gguf")
    for seed, name in enumerate(["first.txt", "second.txt"]):
        write_text(tmp_path / name, 300, seed)
    run_commands(code_in("docs/guides/model.md", "sh"))
    exec(code_in("docs/guides/model.md", "python"), {})
    assert lp.load_checkpoint("saved")["model.layers.0.mlp.up_proj.weight"].format == "int4"
    adapter = lp.load_safetensors("adapter/adapter_model.safetensors")
    # LoRA's second matrices start at zero.
    trained = [lp.asnumpy(x).any() for name, x in adapter.items() if "lora_B" in name]
    assert trained == [True] * 4


def test_the_cpp_example_compiles():
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{lp.get_include()}", "-xc++", "-"]
    done = subprocess.run(command, input=code_in("docs/formats.md", "cpp"), text=True, check=False)
    assert done.returncode == 0


def test_the_table_of_formats_is_the_products():
    page = (ROOT / "docs/formats.md").read_text()
    for dtype in DTYPES.values():
        if dtype.is_float and dtype.itemsize <= 4:
            limits = lp.limits(dtype.name)
            nan = f"0x{limits.bits['quiet_nan']:X}" if limits.has_quiet_nan else "none"
            cells = [f"`{dtype.name}`", f"{dtype.exponent_bits}, {dtype.mantissa_bits}", dtype.bias]
            cells += [f"{limits.max:g}", "yes" if limits.has_infinity else "no", nan]
            assert " | ".join(map(str, cells)) in page


def test_every_op_and_public_name_is_documented():
    accuracy = (ROOT / "docs/accuracy.md").read_text()
    assert [name for name in OPS if f"`{name}`" not in accuracy] == []
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    assert set(lp.__all__) - words == set()


@pytest.mark.parametrize("page", PAGES + NOTES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_activation_example_is_correctly_rounded_on_a_real_model():
    done = run_python("examples/mlp_activation.py", PYTHONPATH=".")
    assert done.returncode == 0, done.stderr
    assert re.search(r"^lp\.silu +max 0\.500 ulp, 0 misrounded", done.stdout, re.MULTILINE)
