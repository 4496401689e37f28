"""What is imported when, and Ctrl-C meanwhile. Each test starts an interpreter."""

import pickle

import numpy as np
import pytest
from toolkit import run_python

import lowp_sycl as lp
from lowp_sycl.cli import parser, results

SLOW = "print(sorted({'numpy', 'dpnp', 'ml_dtypes', 'mpmath', 'torch'} & sys.modules.keys()))"
#: Raises SIGINT in the middle of importing the module that the first argument names.
INTERRUPT_IMPORT = """if True:
    import signal, sys
    def hook(event, arguments):
        if event == "import" and arguments[0] == sys.argv[1]:
            signal.raise_signal(signal.SIGINT)
    sys.addaudithook(hook)
"""


def output_of(script, *arguments):
    done = run_python("-c", script, *arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_a_call_imports_what_it_needs():
    script = f"""if True:
        import sys, lowp_sycl as lp
        lp.__version__
        {SLOW}
        import numpy
        lp.dequantize(lp.quantize(lp.silu(numpy.ones(32, "f2")), "q8_0"))
        {SLOW}
        x = lp.full((2, 32), 3, "float16")
        lp.linear(lp.silu(x).astype("bfloat16"), lp.quantize(x, "q8_0"))
        {SLOW}
        print(lp.asnumpy(x.astype("bfloat16")).dtype)
    """
    assert output_of(script) == ["[]", "['numpy']", "['dpnp', 'numpy']", "bfloat16"]


@pytest.mark.parametrize(
    "words", ["--help", "quantize --help", "test --seed x", "frob", "quantize a b", "compare"]
)
def test_help_and_usage_errors_import_nothing_slow(words):
    script = f"""if True:
        import sys
        from lowp_sycl.cli.main import main
        try:
            sys.exit(main())
        finally:
            {SLOW}
    """
    done = run_python("-c", script, *words.split())
    assert done.returncode == (0 if "help" in words else 2), done.stderr
    assert done.stdout.splitlines()[-1] == "[]"


def test_the_parser_offers_every_printer():
    for name in results.PRINTERS:
        assert parser.parse(["test", "--output", name]).output == name


@pytest.mark.parametrize(
    "first", ["dir(lp)", "import lowp_sycl.products.api", "from lowp_sycl import *", "lp.linear"]
)
def test_the_names_are_there_whatever_comes_first(first):
    script = f"""if True:
        import lowp_sycl as lp
        {first}
        print(callable(lp.linear), set(lp.__all__) <= set(dir(lp)), hasattr(lp, "frob"))
    """
    assert output_of(script) == ["True True False"]


def test_a_pickle_may_be_the_first_use(tmp_path):
    import torch

    stored = lp.asarray(np.ones((2, 2), "f2")), lp.quantize(torch.ones(32), "q8_0")
    (tmp_path / "stored").write_bytes(pickle.dumps(stored))
    script = """if True:
        import pickle, sys
        x, q = pickle.load(open(sys.argv[1], "rb"))
        print((x @ x).tolist(), type(q.data).__name__)
    """
    assert output_of(script, tmp_path / "stored") == ["[[2.0, 2.0], [2.0, 2.0]] Tensor"]


def test_threads_may_unpickle_and_call_at_once(tmp_path):
    x = lp.asarray(np.ones(32, "f2"))
    for k, stored in enumerate([x, lp.quantize(x, "q8_0"), lp.quantize(x, "mxfp4")]):
        (tmp_path / str(k)).write_bytes(pickle.dumps(stored))
    script = """if True:
        import pickle, sys, lowp_sycl as lp
        from concurrent.futures import ThreadPoolExecutor
        def first(k):
            return pickle.load(open(f"{sys.argv[1]}/{k}", "rb")) if k < 3 else lp.zeros(32, "f2")
        print({x.shape for x in ThreadPoolExecutor(4).map(first, range(4))})
    """
    for _ in range(3):
        assert output_of(script, tmp_path) == ["{(32,)}"]


def test_a_handler_that_is_added_before_the_first_use_may_wait_for_a_thread():
    script = """if True:
        import atexit, threading, numpy as np, lowp_sycl as lp
        exiting = threading.Event()
        def work():
            exiting.wait()
            print(lp.neg(np.ones(1, "f4")))
        worker = threading.Thread(target=work, daemon=True)
        worker.start()
        atexit.register(lambda: (exiting.set(), worker.join()))
        lp.neg(np.ones(1, "f4"))
    """
    assert output_of(script) == ["[-1.]"]


def test_a_name_that_was_set_before_the_first_use_stays():
    assert output_of("import lowp_sycl as lp; lp.silu = 5; lp.gelu; print(lp.silu)") == ["5"]


def test_a_compiled_function_may_be_the_first_use():
    script = """if True:
        import torch, lowp_sycl as lp
        print(torch.compile(lambda x: lp.neg(x * 2) + 1, backend="eager")(torch.ones(1)).item())
    """
    assert output_of(script) == ["-1.0"]


@pytest.mark.parametrize("module", ["numpy._core", "dpnp.dpnp_array", "ml_dtypes._finfo"])
def test_ctrl_c_during_an_import_leaves_the_next_call_working(module):
    script = f"""{INTERRUPT_IMPORT}
    import lowp_sycl as lp
    for _ in range(2):
        try:
            print(lp.asnumpy(lp.full(1, 2, "bfloat16")))
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert output_of(script, module) == ["interrupted", "[2]"]


@pytest.mark.parametrize("module", ["argparse", "numpy._core", "dpctl._sycl_queue"])
def test_ctrl_c_while_the_command_starts_is_one_line(module):
    script = f"""{INTERRUPT_IMPORT}
    from lowp_sycl.cli.main import main
    sys.exit(main(["devices"]))
    """
    done = run_python("-c", script, module)
    assert (done.returncode, done.stderr) == (130, "lowp-sycl: interrupted\n")
