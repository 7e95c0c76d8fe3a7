import functools
import shutil
import socket
import sqlite3
import subprocess
import sys
import sysconfig
import types

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oncemap
from oncemap import Dataset, FingerprintError, fingerprint
from support import exactly, make_tokenizer, run_script

DS = Dataset.from_dict({"n": [1, 2]})


def test_similar_values_differ():
    values = [1, 1.0, True, "1", b"1", [1], (1,), {1}, frozenset({1}), {1: 1}, [[1]], [1, 1], None, [], (), {}, ""]
    values += [[[], [1]], [[1], []], ["a", "b"], ["ab"], {"a": [1]}, {"a": (1,)}, range(1), 1 + 0j, bytearray(b"1")]
    assert len({fingerprint(value) for value in values}) == len(values)


class Holder:
    def __init__(self, **members):
        vars(self).update(members)

    def go(self):
        return 1


def test_what_cannot_be_hashed_is_named_before_any_work(calls):
    with socket.socket() as live:
        client = Holder(session=Holder(pool=[Holder(_socket=live)]))

        def tokenize(row):
            calls.note()
            return {"v": client.go()}

        with pytest.raises(FingerprintError, match=r"(?s)tokenize → client → session → pool → \[0\] → _socket.*inside"):
            DS.map(tokenize)
    assert calls.take() == 0


def test_what_cannot_be_sent_is_named(monkeypatch):
    monkeypatch.setattr(oncemap.cache.fingerprint.rules, "_REGISTERED", {})
    oncemap.register_fingerprint(Holder, lambda holder: "all alike")
    client = Holder(inner=Holder(database=sqlite3.connect(":memory:")))

    def look_up(row):
        return {"v": client.go()}

    assert fingerprint(client) == fingerprint(Holder())
    with pytest.raises(FingerprintError, match="send look_up → client → inner → database, a Connection"):
        DS.map(look_up)
    client.inner.database.close()


def test_a_module_under_a_computed_name_is_refused(tmp_path):
    (tmp_path / "plug1.py").write_text("K = 1")
    script = """
        import importlib, oncemap
        oncemap.Dataset.from_dict({"n": [1]}).map(lambda row: {"v": importlib.import_module(f"plug{row['n']}").K})
    """
    assert "'plug1' is only found as the function runs" in run_script(script, tmp_path, check=False).stderr


def test_nesting_past_the_recursion_limit_is_a_clear_error():
    value = []
    for _ in range(5000):
        value = [value]
    with pytest.raises(FingerprintError, match="nested deeper"):
        fingerprint(value)


def test_an_earlier_fingerprint_as_version_keeps_its_results(calls):
    def slow(row):
        calls.note()
        return {"v": row["n"]}

    def slow_with_print(row):
        print(row)
        return slow(row)

    earlier = DS.map(slow).stats()[-1].fingerprint
    assert DS.map(slow_with_print, version=earlier)["v"] == [1, 2] and calls.take() == 2
    assert DS.map(slow_with_print)["v"] == [1, 2] and calls.take() == 2


def test_tokenizers_count_by_content(tmp_path):
    transformers = pytest.importorskip("transformers")
    loaded = []
    for place in ("here", "there"):
        make_tokenizer().save_pretrained(tmp_path / place)
        loaded.append(transformers.AutoTokenizer.from_pretrained(tmp_path / place))
    here, there = loaded
    assert fingerprint(here) == fingerprint(there)
    assert fingerprint(lambda: str(here).name_or_path) != fingerprint(lambda: str(there).name_or_path)
    seen = {fingerprint(here), fingerprint(make_tokenizer(["other"]))}
    for change in (lambda: here.add_tokens(["new"]), lambda: setattr(here, "truncation_side", "left")):
        change()
        seen.add(fingerprint(here))
    assert len(seen) == 4


def test_torch_models_count_by_weights_and_mode(executor):
    torch = pytest.importorskip("torch")

    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.Dropout()).to(torch.bfloat16).eval()

    model = build()
    embed = lambda row: {"v": model(torch.tensor([row["n"]], dtype=torch.bfloat16))}  # noqa: E731
    assert DS.map(embed, num_proc=2)["v"] == [embed(row)["v"].tolist() for row in DS]
    assert fingerprint(model) == fingerprint(build()) != fingerprint(build().train())
    with torch.no_grad():
        model[0].weight[2, 0] += 1
    assert fingerprint(model) != fingerprint(build())


def test_a_compiled_extension_counts_by_content(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    source = """
        #include <Python.h>
        static PyObject *get(PyObject *self, PyObject *unused) { return PyLong_FromLong(VALUE); }
        static PyMethodDef methods[] = {{"get", get, METH_NOARGS, NULL}, {NULL}};
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", NULL, -1, methods};
        PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }
    """
    script = """
        import oncemap
        from native import get
        print(oncemap.Dataset.from_dict({"n": [1]}).map(lambda row: {"v": get()})["v"][0])
    """
    for value in (1, 2):
        flags = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", f"-DVALUE={value}", "-xc", "-"]
        flags += ["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")
        subprocess.run(["cc", *flags, "-o", tmp_path / "native.so"], input=source, text=True, check=True)
        assert run_script(script, tmp_path).stdout == f"{value}\n"


def test_notebook_cells(tmp_path):
    script = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        def cell(source):
            shell.run_cell(source, store_history=True).raise_error()
        def run():
            cell("out = ds.map(fn); print(out['v'][0], out.stats()[-1].rows_computed)")
        cell("import math, oncemap; ds = oncemap.Dataset.from_dict({'n': [4]})")
        define = "class Scale:\\n  def of(self, n): return math.sqrt(n) * K\\n"
        define += "fn = lambda row: {'v': Scale().of(row['n'])}"
        cell("K = 1"); cell(define); run()
        cell("other = 5"); cell("# again\\nimport math\\n" + define); run()
        cell("K = 2"); run()
        cell(define.replace("*", "+ 1 +")); run()
        cell(define); run()
    """
    output = run_script(script, tmp_path, IPYTHONDIR=str(tmp_path)).stdout
    assert output.splitlines() == ["2.0 1", "2.0 0", "4.0 1", "5.0 1", "4.0 0"]


SLOTS = {
    "atom": ["a", "b", "x", "K", "L", "p", "q", "0", "1", "1.0", "True", "'s'", "box.k", "box.l", "f(a)", "g(a)"],
    "operator": ["+", "-", "*", "<", "==", "and", "or"],
    "target": ["a", "b"],
    "order": ["p, q", "q, p"],
    "number": ["1", "2", "2.0"],
    "indent": ["", "  "],
}
TEMPLATE = """
K, L = {number}, {number}
box.k, box.l = {number}, {number}
def f({order}=3): return p {operator} q
def g(n, m={number}): return f(p=n, q=m)
def make({order}):
  def fn(x):
    a, b = {number}, {number}
    for _ in range(2):
      {target} = {atom} {operator} {atom}
    {indent}{target} = {atom} if {atom} else {atom}
    try:
      {target} = {atom} {operator} {atom}
    except TypeError:
      {target} = {atom}
    return [{atom} {operator} {atom} for {target} in (a, b)], (lambda: {atom})()
  return fn
fn = make({number}, 5)
"""
PIECES = TEMPLATE.replace("}", "{").split("{")
choices = st.tuples(*(st.sampled_from(SLOTS[slot]) for slot in PIECES[1::2]))


def build(chosen):
    source = "".join(text + choice for text, choice in zip(PIECES[::2], [*chosen, ""], strict=True))
    namespace = {"__name__": "generated", "box": types.SimpleNamespace()}
    exec(compile(source, "generated.py", "exec"), namespace)
    return namespace["fn"]


def outputs(function):
    def attempt(x):
        try:
            return function(x)
        except Exception as error:
            return type(error)

    return exactly([attempt(x) for x in (0, 1, 7, "t")])


@settings(max_examples=60)
@given(choices, choices)
def test_functions_whose_outputs_differ_have_other_fingerprints(base, other):
    mutants = [(*base[:at], other[at], *base[at + 1 :]) for at in range(len(base))]
    by_fingerprint = {}
    for function in map(build, {base, *mutants}):
        assert by_fingerprint.setdefault(fingerprint(function), outputs(function)) == outputs(function)
    assert fingerprint(build(base)) in by_fingerprint


def test_rays_replacement_of_print_changes_no_key(monkeypatch):
    from ray.experimental.tqdm_ray import safe_print

    def noisy(row):
        print(row)

    before = fingerprint(noisy)
    monkeypatch.setattr("builtins.print", safe_print)
    assert fingerprint(noisy) == before
    monkeypatch.setattr("builtins.print", lambda *values: None)
    assert fingerprint(noisy) != before


def test_lambdas_of_one_version_differ_by_their_own_text():
    def double(row):
        return {"m": 2 * row["n"]}

    def square(row):
        return {"m": row["n"] ** 2}

    lambdas = [lambda row: double(row), lambda row: square(row), lambda row: {"m": 1}, lambda row: {"m": 2}]
    for ds in (DS, DS.with_transform(lambda batch: batch)):
        results = [ds.map(each, version="1").with_format(None)["m"][:] for each in lambdas]
        assert results == [[2, 4], [1, 4], [1, 1], [2, 2]]
    assert [DS.map(lambda row, k=k: {"m": k}, version="1")["m"][0] for k in (1, 5)] == [1, 5]
    steps = [lambda total, n: (total, 1), lambda total, n: (total, 2)]
    assert [list(Dataset.range(1).scan(0, each, version="1")) for each in steps] == [[1], [2]]
    double = square  # noqa: F811
    assert DS.map(lambda given: double(given), version="1")["m"] == [2, 4]


def test_a_version_stands_for_one_function_alone():
    def double(row):
        return {"m": 2 * row["n"]}

    def square(row):
        return {"m": row["n"] ** 2}

    assert [DS.map(each, version="1")["m"][:] for each in (double, square)] == [[2, 4], [1, 4]]
    assert [DS.map(each, new_fingerprint="1")["m"][:] for each in (double, square)] == [[2, 4], [2, 4]]
    for add in (1, 2):
        shifted = DS.with_transform(lambda batch, add=add: {"n": [n + add for n in batch["n"]]})
        assert shifted.map(double, version="1").with_format(None)[0]["m"] == 2 + 2 * add
        assert list(Dataset.range(1).scan(add, lambda total, n: (total, total), version="1")) == [add]


def test_a_file_among_a_constructors_arguments_counts(tmp_path):
    class Reads:
        def __init__(self, path):
            self.text = pa.OSFile(path).read().decode()

        def __call__(self, row):
            return {"v": self.text}

    for text in "ab":
        (path := tmp_path / "weights").write_text(text)
        assert DS.map(Reads, fn_constructor_args=[str(path)])[0]["v"] == text


def test_a_member_of_a_namespace_package_has_its_own_version(tmp_path):
    site = tmp_path / "site-packages"

    def install(name, version):
        for old in site.glob(f"{name}-*"):
            shutil.rmtree(old)
        (site / "space/cloud" / name).mkdir(parents=True, exist_ok=True)
        (site / "space/cloud" / name / "__init__.py").write_text(f"V = {version}")
        (site / f"{name}-{version}.dist-info").mkdir()
        (site / f"{name}-{version}.dist-info/RECORD").write_text(f"space/cloud/{name}/__init__.py,,")

    script = f"""
        import sys, oncemap
        sys.path.append({str(site)!r})
        def fn(row):
            from space.cloud import second
            return {{"v": second.V}}
        print(oncemap.Dataset.from_dict({{"n": [1]}}).map(fn)[0]["v"])
    """
    install("first", 1)
    for version in (1, 2):
        install("second", version)
        assert run_script(script, tmp_path).stdout == f"{version}\n"


def test_a_decorated_method_is_a_function(executor):
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @np.errstate(over="raise")
        def scale(self, row):
            return {"m": row["n"] * self.factor}

    ds = Dataset.from_dict({"n": [3]})
    assert [ds.map(Scaler(factor).scale)[0]["m"] for factor in (2, 5)] == [6, 15]


def test_running_a_partial_leaves_its_fingerprint_alone():
    add = functools.partial(max, 1)
    function = lambda row: {"v": add(row["n"])}  # noqa: E731
    before = fingerprint(function)
    assert DS.map(function)["v"] == [1, 2] and fingerprint(function) == before


def test_captured_labels_keep_their_key_in_another_release(monkeypatch):
    labels = oncemap.ClassLabel(names=["a", "b"])
    before = fingerprint(lambda row: labels.str2int(row["name"]))
    monkeypatch.setattr(oncemap, "__version__", "99")
    assert fingerprint(lambda row: labels.str2int(row["name"])) == before
