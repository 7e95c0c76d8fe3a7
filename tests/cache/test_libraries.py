"""Objects of libraries that pickle refuses, or pickles otherwise in each process."""

from importlib.util import find_spec

import numpy as np
import pytest
from scipy.stats import norm

from oncemap import Dataset
from support import run_script

# Each defines `f`, which K changes.
OBJECTS = {
    "torch: a layer under weight_norm": """
import torch
torch.manual_seed(K)
layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(1, 1))
f = lambda n: layer(torch.tensor([float(n)])).item()""",
    "torch: a model that generates": """
import torch, transformers
torch.manual_seed(0)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1)).eval()
model.generation_config.max_new_tokens, generate = K, model.generate
f = lambda n: generate(torch.tensor([[n]])).tolist()""",
    "scipy: distributions": """
from scipy.stats import multivariate_normal, norm
frozen, joint = norm(K), multivariate_normal([0])
f = lambda n: float(norm.cdf(n) + frozen.cdf(n) + joint.pdf([n]))""",
    "numba: compiled functions": """
import numba
@numba.njit
def add(n): return n + K
@numba.njit("float32(float32)")
def third(n): return add(n) / 3
@numba.vectorize
def double(n): return 2 * n
f = lambda n: float(third(n) + double(n))""",
    "jax: a compiled function": """
import jax
add = jax.jit(lambda n: n + K)
f = lambda n: int(add(n))""",
    "spacy: a pipeline": """
import spacy
nlp = spacy.blank("en")
nlp.add_pipe("entity_ruler").add_patterns([{"label": "N", "pattern": str(K)}])
f = lambda n: len(nlp(f"see {n}").ents)""",
    "spacy: a stop word": """
import spacy
nlp = spacy.blank("en")
nlp.vocab[str(K)].is_stop = True
f = lambda n: nlp(str(n))[0].is_stop""",
    "tokenizers: a setting": """
import tokenizers
tok = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
tok.add_special_tokens(["<s>"])
tok.encode_special_tokens = K == 2
f = lambda n: tok.encode("<s>").ids""",
    "cachetools: a method": """
import cachetools
class Table:
    def __init__(self): self.cache = {}
    @cachetools.cachedmethod(lambda self: self.cache)
    def get(self, n): return n + K
f = Table().get""",
    "cachetools: a function with a lock": """
import cachetools.func
f = cachetools.func.ttl_cache()(lambda n: n + K)""",
    "contextlib: a decorator": """
import contextlib, json
decoder = json.JSONDecoder(parse_int=lambda text: int(text) + K)
@contextlib.contextmanager
def timed(name): yield
@timed("f")
def f(n): return decoder.raw_decode(f"{n} and more")[0]""",
    "functools: a sentinel": """
import functools
held, text = [functools._NOT_FOUND], str(K)
f = lambda n: text * (held[0] is functools._NOT_FOUND)""",
}
JOB = """
import oncemap, warnings
warnings.filterwarnings("error", "map")
ds = oncemap.Dataset.from_dict({"n": [1, 2]}).map(lambda row: {"v": f(row["n"])})
print(ds["v"] == [f(1), f(2)], ds.stats()[-1].rows_computed)
"""


def test_each_is_reused_by_another_process_until_it_changes(tmp_path):
    """All in one script, since importing the libraries takes most of the time."""
    names = [name for name in OBJECTS if find_spec(name.partition(":")[0])]

    def outcomes(*values):
        sources = [f"K = {k}{OBJECTS[name]}{JOB}" for k in values for name in names]
        script = f"for source in {sources!r}: exec(source, {{'__name__': '__main__'}})"
        return run_script(script, tmp_path).stdout.splitlines()

    lines = outcomes(1) + outcomes(1, 2)
    found = {name: lines[at :: len(names)] for at, name in enumerate(names)}
    assert found == {name: ["True 2", "True 0", "True 2"] for name in names} != {}


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_distributions_draws_follow_the_programs_seed(is_bound, executor):

    def draws(seed, **options):
        np.random.seed(seed)
        draw = norm.rvs
        function = (lambda row: {"v": draw()}) if is_bound else (lambda row: {"v": norm.rvs()})
        return list(Dataset.from_dict({"n": [0] * 4}).map(function, **options)["v"])

    assert draws(1) == draws(1, load_from_cache_file=False)
    assert len({*draws(1), *draws(2)}) == 8
