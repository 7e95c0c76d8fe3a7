"""Ordinary edits that are hard for a cache. Each is a program, in which «old¦new» marks what is edited.

`job.py` defines `fn`, and may define `options` for `map`. A line `#: name` begins another file.
"""

# A program on one line is easier to scan than a wrapped one.
# ruff: noqa: E501

CHANGES = {
    "constant": "def fn(row): return {'v': row['n'] + «1¦2»}",
    "int to float": "def fn(row): return {'v': str(row['n'] + «1¦1.0»)}",
    "int to bool": "X = «1¦True»\ndef fn(row): return {'v': str(X)}",
    "zero's sign": "def fn(row): return {'v': str(«0.0¦-0.0»)}",
    "operator": "def fn(row): return {'v': row['n'] «+¦-» 1}",
    "column read": "def fn(row): return {'v': str(row[«'n'¦'text'»])}",
    "method name": "def fn(row): return {'v': row['text'].«upper¦title»()}",
    "swapped locals": "def fn(row):\n  a, b = 1, row['n']\n  return {'v': «a - b¦b - a»}",
    "indentation": "def fn(row):\n  v = 0\n  for _ in 'ab':\n    v += 1\n«    ¦  »v += 10\n  return {'v': v}",
    "reach of a try": """
        def fn(row):
          v = 'outer'
          try:
            try:
              pass«; 1 / 0¦; v += ''»
            except ZeroDivisionError: v = 'inner'
            «v += ''¦1 / 0»
          except ZeroDivisionError: pass
          return {'v': v}""",
    "default": "def fn(row, add=«1¦2»): return {'v': add}",
    "keyword-only default": "def fn(row, *, add=«1¦2»): return {'v': add}",
    "global": "LIMIT = «1¦2»\ndef fn(row): return {'v': LIMIT}",
    "global in a comprehension": "K = «1¦2»\ndef fn(row): return {'v': [K for _ in 'a']}",
    "global set after the def": "K = 0\ndef fn(row): return {'v': K}\nK = «1¦2»",
    "closure": "def make(k): return lambda row: {'v': k}\nfn = make(«1¦2»)",
    "swapped closure": "def make(a, b): return lambda row: {'v': (lambda: a - b)()}\nfn = make(«1, 2¦2, 1»)",
    "partial": "import functools\nfn = functools.partial(lambda row, k: {'v': k}, k=«1¦2»)",
    "fn_kwargs": "def fn(row, k): return {'v': k}\noptions = dict(fn_kwargs={'k': «1¦2»})",
    "swapped keyword parameters": "def f(«a, b¦b, a»): return «a - b¦b - a»\ndef fn(row): return {'v': f(a=1, b=5)}",
    "swapped parameters under fn_kwargs": """
        def fn(row, «a, b¦b, a»): return {'v': «a - b¦b - a»}
        options = dict(fn_kwargs={'a': 1, 'b': 5})""",
    "parameters filled from the row": """
        def f(«n, text¦text, n»): return str(«n¦text»)
        def fn(row): return {'v': f(**row)}""",
    "dict order": "D = «{'a': 1, 'b': 2}¦{'b': 2, 'a': 1}»\ndef fn(row): return {'v': list(D)}",
    "nested config": "C = {'a': {'k': «1¦2»}}\ndef fn(row): return {'v': C['a']['k']}",
    "set member": "S = {'a', «'b'¦'c'»}\ndef fn(row): return {'v': sorted(S)}",
    "list to tuple": "X = «[1]¦(1,)»\ndef fn(row): return {'v': str(X)}",
    "cycle": "X = [«1¦2»]; X.append(X)\ndef fn(row): return {'v': X[1][1][0]}",
    "aliasing": "A = []; B = «A¦[]»\ndef fn(row): return {'v': A is B}",
    "helper": "def helper(): return «1¦2»\ndef fn(row): return {'v': helper()}",
    "recursive helper": "def f(n): return «1¦2» if n < 1 else g(n - 1)\ng = lambda n: f(n)\nfn = lambda r: {'v': f(3)}",
    "shadowed builtin": "«¦len = lambda x: 0»\ndef fn(row): return {'v': len(row['text'])}",
    "imported function": "from utils import fn\n#: utils.py\ndef fn(row): return {'v': «1¦2»}",
    "module attribute": "import utils\nfn = lambda row: {'v': utils.f()}\n#: utils.py\ndef f(): return «1¦2»",
    "three modules deep": """
        import a
        fn = lambda row: {'v': a.f()}
        #: a.py
        from pkg import b
        def f(): return b.g()
        #: pkg/__init__.py
        #: pkg/b.py
        from .c import K
        def g(): return K
        #: pkg/c.py
        K = «1¦2»""",
    "patched module": "import utils\nutils.K = «1¦2»\nfn = utils.fn\n#: utils.py\nK = 0\nfn = lambda row: {'v': K}",
    "import in the body": "def fn(row):\n  import utils\n  return {'v': utils.f()}\n#: utils.py\ndef f(): return «1¦2»",
    "from in the body": "def fn(row):\n  from utils import f as g\n  return {'v': g()}\n#: utils.py\nf = lambda: «1¦2»",
    "dotted import in the body": """
        def fn(row):
          import pkg.b
          import pkg.c as c
          return {'v': [pkg.b.g(), c.K]}
        #: pkg/b.py
        def g():
          from . import c
          return [c.K for _ in 'a'][0]
        #: pkg/c.py
        K = «1¦2»""",
    "import into a global": """
        def fn(row):
          global utils
          import utils
          return {'v': other()}
        def other(): return utils.K
        #: utils.py
        K = «1¦2»""",
    "optional import": """
        def fn(row):
          try: import fast
          except ImportError: return {'v': 0}
          return {'v': fast.K}
        #: «slow¦fast».py
        K = 1""",
    "import_module": """
        import importlib
        NAME = 'utils'
        def fn(row): return {'v': importlib.import_module(NAME).K}
        #: utils.py
        K = «1¦2»""",
    "getattr": "import utils\nfn = lambda row: {'v': getattr(utils, 'f' + 'g')()}\n#: utils.py\nfg = lambda: «1¦2»",
    "module as an argument": "import utils\nf = lambda m: m.K\nfn = lambda row: {'v': f(utils)}\n#: utils.py\nK = «1¦2»",
    "module in a closure": """
        def make():
          import utils
          return lambda row: {'v': utils.K}
        fn = make()
        #: utils.py
        K = «1¦2»""",
    "either module": """
        import a, b
        def fn(row): return {'v': (a if row['n'] else b).K}
        #: a.py
        K = «1¦2»
        #: b.py
        K = 0""",
    "lazy module attribute": "import u\nfn = lambda row: {'v': u.K}\n#: u.py\ndef __getattr__(name): return «1¦2»",
    "globals()": "from utils import fn\n#: utils.py\nfn = lambda row: {'v': globals()['f' + 'g']()}\nfg = lambda: «1¦2»",
    "eval": "from utils import fn\n#: utils.py\nK = «1¦2»\nfn = lambda row: {'v': eval('K')}",
    "dispatch table": "TABLE = {'a': lambda: «1¦2»}\ndef fn(row): return {'v': TABLE[chr(97)]()}",
    "registry": """
        RULES = []
        @RULES.append
        def rule(): return «1¦2»
        def fn(row): return {'v': [each() for each in RULES]}""",
    "subclass registry": """
        class Base: pass
        class Rule(Base): k = «1¦2»
        def fn(row): return {'v': [each.k for each in Base.__subclasses__()]}""",
    "singledispatch": """
        import functools
        @functools.singledispatch
        def f(x): return 0
        @f.register
        def _(x: int): return «1¦2»
        def fn(row): return {'v': f(row['n'])}""",
    "decorator": """
        import functools
        def plus(f):
          @functools.wraps(f)
          def wrapper(*args, **kwargs): return {'v': f(*args, **kwargs) + «1¦2»}
          return wrapper
        @plus
        def fn(row): return row['n']""",
    "under a library's decorator": """
        import contextlib
        @contextlib.contextmanager
        def f(): yield «1¦2»
        def fn(row):
          with f() as v: return {'v': v}""",
    "wrapper of a library function": """
        import functools, json
        @functools.wraps(json.dumps)
        def dumps(x): return «1¦2»
        fn = lambda row: {'v': dumps(0)}""",
    "under lru_cache": "import functools\n@functools.cache\ndef f(): return «1¦2»\nfn = lambda row: {'v': f()}",
    "function attribute": "def f(): pass\nf.k = «1¦2»\nfn = lambda row: {'v': f.k}",
    "name that is read": "def «f¦g»(): pass\nh = «f¦g»\nfn = lambda row: {'v': h.__name__}",
    "docstring that is read": "def f(): '«a¦b»'\nfn = lambda row: {'v': f.__doc__}",
    "object state": """
        class F:
          def __init__(self, k): self.k = k
          def __call__(self, row): return {'v': self.k}
        fn = F(«1¦2»)""",
    "slots": "class C: __slots__ = 'k',\nc = C(); c.k = «1¦2»\nfn = lambda row: {'v': c.k}",
    "base class": """
        from utils import Base
        class F(Base):
          def run(self, row): return {'v': super().k()}
        fn = F().run
        #: utils.py
        class Base:
          def k(self): return «1¦2»""",
    "class attribute": "class C: k = «1¦2»\nfn = lambda row: {'v': C.k}",
    "property": "class C:\n  @property\n  def k(self): return «1¦2»\nc = C()\nfn = lambda row: {'v': c.k}",
    "cached property": """
        import functools
        class C:
          @functools.cached_property
          def k(self): return «1¦2»
        c = C()
        fn = lambda row: {'v': c.k}""",
    "static and class methods": """
        import abc
        class C(abc.ABC):
          @staticmethod
          def k(): return «1¦2»
          @classmethod
          def run(cls, row): return {'v': cls.k()}
        fn = C.run""",
    "metaclass": "class M(type):\n  def k(cls): return «1¦2»\nclass C(metaclass=M): pass\nfn = lambda row: {'v': C.k()}",
    "class in the body": "K = «1¦2»\ndef fn(row):\n  class C: k = K\n  return {'v': C.k}",
    "enum value": "import enum\nclass E(enum.Enum): A = «1¦2»\nfn = lambda row: {'v': E.A.value}",
    "enum order": "import enum\nE = enum.Enum('E', «'A B'¦'B A'»)\nfn = lambda row: {'v': [e.name for e in E]}",
    "enum member": "import enum\nE = enum.IntFlag('E', 'A B')\nX = E.«A¦B»\nfn = lambda row: {'v': int(X | E.A)}",
    "dataclass default": """
        import dataclasses
        @dataclasses.dataclass(frozen=True)
        class C:
          k: int = «1¦2»
          l: list = dataclasses.field(default_factory=list)
        fn = lambda row: {'v': str(dataclasses.asdict(C()))}""",
    "namedtuple": "import typing\nclass P(typing.NamedTuple): k: int = «1¦2»\nfn = lambda row: {'v': P().k}",
    "pydantic field": "import pydantic\nclass M(pydantic.BaseModel): k: int\nm = M(k=«1¦2»)\nfn = lambda r: {'v': str(m)}",
    "pydantic annotation": """
        import pydantic
        class M(pydantic.BaseModel): k: «int¦float»
        fn = lambda row: {'v': str(M(k='1'))}""",
    "pydantic validator": """
        import pydantic
        class M(pydantic.BaseModel):
          k: int
          @pydantic.field_validator('k')
          @classmethod
          def check(cls, k): return k + «1¦2»
        fn = lambda row: {'v': M(k=0).k}""",
    "argparse": "import argparse\nargs = argparse.Namespace(k=«1¦2»)\nfn = lambda row: {'v': args.k}",
    "regex": "import re\nP = re.compile('«a¦b»')\nfn = lambda row: {'v': P.sub('', row['text'])}",
    "regex flag": "import re\nsub = re.compile('A', «0¦re.I»).sub\nfn = lambda row: {'v': sub('', row['text'])}",
    "library function": "from math import «floor¦ceil» as f\nfn = lambda row: {'v': f(1.5)}",
    "library attribute": "import math\nfn = lambda row: {'v': math.«floor¦ceil»(1.5)}",
    "library version": """
        import sys; sys.path.append('libs')
        import fancy
        fn = lambda row: {'v': fancy.f()}
        #: libs/fancy.py
        def f(): return «1¦2»
        #: libs/fancy-«1.0¦1.1».dist-info/RECORD
        fancy.py,,""",
    "own package, reinstalled under one version": """
        import sys; sys.path.append('libs')
        from mine import fn
        #: libs/mine.py
        def fn(row): return {'v': «1¦2»}
        #: libs/other_name-0.1.dist-info/direct_url.json
        #: libs/other_name-0.1.dist-info/RECORD
        mine.py,sha256=«a¦b»,9""",
    "middle of an array": """
        import numpy as np
        A = np.zeros(100_000); A[50_000] = «1¦2»
        fn = lambda row: {'v': float(A.sum())}""",
    "array dtype": "import numpy as np\nA = np.zeros(1, '«i¦f»8')\nfn = lambda row: {'v': str(A)}",
    "array strides": "import numpy as np\nA = np.arange(4).reshape(2, 2)«¦.T»\nfn = lambda row: {'v': A.tolist()}",
    "pandas cell": """
        import pandas as pd
        T = pd.DataFrame({'a': range(1000), 'b': ['x'] * 1000}); T.loc[500, 'b'] = '«y¦z»'
        fn = lambda row: {'v': T.b[500]}""",
    "arrow slice": "import pyarrow as pa\nT = pa.table({'a': [1, 2]}).slice(«0¦1», 1)\nfn = lambda r: T.to_pylist()[0]",
    "seed": "import random\nrandom.seed(«1¦2»)\nfn = lambda row: {'v': random.random()}\nis_random = True",
    "file that is read": "fn = lambda row: {'v': open('k.txt').read()}\n#: k.txt\n«1¦2»",
    "file read through a library": "import numpy as np\nfn = lambda r: {'v': float(np.loadtxt('k' + 'k'))}\n#: kk\n«1¦2»",
    "file read by compiled code": """
        import pyarrow as pa
        fn = lambda row: {'v': pa.OSFile('k.txt').read().decode()}
        #: k.txt
        «1¦2»""",
    "file under a warm memo": """
        import functools, pathlib
        @functools.cache
        def load(): return pathlib.Path('k').with_suffix('.txt').read_text()
        load()
        fn = lambda row: {'v': load()}
        #: k.txt
        «1¦2»""",
    "file read at import": "from utils import fn\n#: utils.py\nK = open('k').read()\nfn = lambda r: {'v': K}\n#: k\n«1¦2»",
    "file read in a thread": """
        from concurrent.futures import ThreadPoolExecutor
        fn = lambda row: {'v': ThreadPoolExecutor().submit(lambda: open('k' + str(1)).read()).result()}
        #: k1
        «1¦2»""",
    "file read by a module named like Python's": "from inspector import fn\n#: inspector.py\nfn = lambda r: {'v': open(f'k{1}').read()}\n#: k1\n«1¦2»",
    "file opened for appending first": "def fn(row):\n  open(f'k{1}', 'a').close()\n  return {'v': open(f'k{1}').read()}\n#: k1\n«1¦2»",
    "file that a glob tests for": "import glob\nfn = lambda row: {'v': glob.glob('d/*/label')}\n#: d/a/«other¦label»",
    "file tested with access": "import os\nfn = lambda row: {'v': os.access(f'k{1}', os.R_OK)}\n#: k«0¦1»",
    "file in a default": "import pyarrow as pa\ndef fn(row, path='k.txt'): return {'v': pa.OSFile(path).read().decode()}\n#: k.txt\n«1¦2»",
    "file in an attribute": """
        import pyarrow as pa
        class F:
          def __call__(self, row): return {'v': pa.OSFile(self.path).read().decode()}
        fn = F(); fn.path = 'k.txt'
        #: k.txt
        «1¦2»""",
    "locals of the frame": "import sys\ndef fn(row):\n  «a, b¦b, a» = 1, 2\n  return {'v': sys._getframe().f_locals['a']}",
    "seed of a captured dataset": "import oncemap\nD = oncemap.Dataset.range(99).seed(«1¦2»)\nfn = lambda row: {'v': D.shuffle()[0]}",
    "file that appears": "import os\nfn = lambda row: {'v': os.path.exists('b')}\n#: «a¦b»",
    "folder listing": "import glob\nfn = lambda row: {'v': sorted(glob.glob('d/*'))}\n#: d/«a¦b»",
    "variable": "import os\nos.environ['MODE'] = '«a¦b»'\nfn = lambda row: {'v': os.environ['MODE']}",
    "variable that appears": "import os\n«¦os.environ['MODE'] = 'b'»\nfn = lambda row: {'v': os.getenv('MO' + 'DE', 'a')}",
    "sys.modules": "from u import fn\n#: u.py\nimport sys\nK = «1¦2»\nfn = lambda row: {'v': getattr(sys.modules[__name__], 'K')}",
    "command line": "import sys\nsys.argv.append('«a¦b»')\nfn = lambda row: {'v': sys.argv[1]}",
    "locals by name": "def fn(row):\n  «a, b¦b, a» = 1, 2\n  return {'v': '{a}{b}'.format(**locals())}",
    "global in a pandas query": "import pandas as pd\nK = «0¦1»\nfn = lambda row: {'v': len(pd.DataFrame({'a': [1]}).query('a > @K'))}",
    "method order that is read": "class C:\n  «a = lambda: 1; b = lambda: 2¦b = lambda: 2; a = lambda: 1»\nfn = lambda row: {'v': [name for name in vars(C) if len(name) == 1]}",
    "dataclass sentinel": """
        from dataclasses import MISSING, dataclass, fields
        @dataclass
        class C: x: int«¦ = 1»
        fn = lambda row: {'v': fields(C)[0].default is MISSING}""",
    "TypedDict under pydantic": """
        import pydantic, typing_extensions
        class T(typing_extensions.TypedDict): k: «int¦float»
        fn = lambda row: {'v': str(pydantic.TypeAdapter(T).validate_python({'k': '1'}))}""",
    "alias in a string annotation": """
        import typing
        X = «int¦float»
        class C: k: 'X'
        fn = lambda row: {'v': str(typing.get_type_hints(C))}""",
    "pydantic forward reference": """
        import pydantic
        class A(pydantic.BaseModel): b: 'B'
        class B(pydantic.BaseModel): k: int = «1¦2»
        fn = lambda row: {'v': A(b={}).b.k}""",
    "validate_call": """
        import pydantic
        @pydantic.validate_call
        def f(x: «int¦float»): return str(x)
        fn = lambda row: {'v': f('1')}""",
    "template": "import jinja2\nT = jinja2.Template('«a¦b» {{n}}')\nfn = lambda row: {'v': T.render(n=row['n'])}",
    "sqlite log": """
        import sqlite3
        db = sqlite3.connect('x.db'); db.executescript('pragma journal_mode=wal; create table t(k); insert into t values («1¦2»)')
        fn = lambda row: {'v': sqlite3.connect('file:x.db?mode=ro', uri=True).execute('select k from t').fetchone()[0]}""",
    "link that is resolved": """
        import os, pathlib
        os.symlink('«a¦b»', 'link')
        fn = lambda row: {'v': pathlib.Path('link', f'{0}').resolve().read_text()}
        #: a/0
        1
        #: b/0
        2""",
    "working folder": """
        import os
        os.chdir('«a¦b»')
        fn = lambda row: {'v': open(os.path.abspath(f'{0}')).read()}
        #: a/0
        1
        #: b/0
        2""",
    "linecache": "import linecache\nfn = lambda row: {'v': linecache.getline(f'k{1}', 1)}\n#: k1\n«1¦2»",
    "file of a row, read by compiled code": """
        import pandas as pd
        pd.DataFrame({'k': [«1¦2»]}).to_parquet('p0')
        fn = lambda row: {'v': int(pd.read_parquet(f'p{0}').k[0])}""",
    "reader imported by name": "from pyarrow.csv import read_csv\nfn = lambda row: read_csv(f'k{1}').to_pylist()[0]\n#: k1\nv\n«1¦2»",
    "whole environment": "import os\n«¦os.environ['ZZ'] = 'b'»\nfn = lambda row: {'v': [name for name in os.environ if name == 'ZZ']}",
    "depends_on a folder": """
        import subprocess
        fn = lambda row: {'v': subprocess.getoutput('cat d/*')}
        options = dict(depends_on=['d'])
        #: d/k
        «1¦2»""",
    "depends_on a module": """
        import importlib, plug1
        fn = lambda row: {'v': importlib.import_module(f'plug{1}').K}
        options = dict(depends_on=[plug1])
        #: plug1.py
        K = «1¦2»""",
    "version": "fn = lambda row: {'v': «1¦2»}\noptions = dict(version='«1¦2»')",
}

NO_CHANGES = {
    "nothing, but the hash seed": "S = {'a', 'b', 'c', ('d', 1), None}\nfn = lambda row: {'v': row['text'] in S}",
    "set constant": "fn = lambda row: {'v': row['text'] in {«'a', 'b', 'c'¦'c', 'b', 'a'»}}",
    "set in an object": """
        import dataclasses
        @dataclasses.dataclass(frozen=True)
        class Word: text: str
        class F:
          def __init__(self): self.words, self.known = set('abcdef'), {Word(c) for c in 'abcdef'}
          def __call__(self, row): return {'v': row['text'] in self.words}
        fn = F()""",
    "comment": "def fn(row):«¦  # why»\n  return {'v': 1}",
    "formatting": "def fn(row):\n  return {«'v': max(row['n'], 1)¦\n    \"v\": max(\n      row['n'],\n      0x1,\n    ),\n  »}",
    "one line to many": "def fn(row):\n  if row['n']:« ¦\n    pass\n    »return {'v': 1}\n  return {'v': 2}",
    "docstring": "def fn(row):\n  «¦'''Adds a column.'''»\n  return {'v': 'x', 'w': None}",
    "class docstring": "class F:\n  '«a¦b»'\n  def __call__(self, row): return {'v': 1}\nfn = F()",
    "annotations": "def fn(row«¦: dict»)«¦ -> dict»:\n  v«¦: int» = 1\n  return {'v': v}",
    "inner annotations": """
        def fn(row):
          def inner(x«¦: list[int]», k=2)«¦ -> int»: return x + k + row['n']
          return {'v': inner(1)}""",
    "dataclass annotation": """
        import dataclasses
        @dataclasses.dataclass
        class C: k: «int¦float» = 1
        fn = lambda row: {'v': C().k}""",
    "local names": "def fn(«row¦example»):\n  «a¦z» = «row¦example»['n']\n  return {'v': «a¦z»}",
    "captured names": "def fn(row):\n  «a¦z», m = 1, 2\n  return {'v': [«a¦z» - m for _ in 'a']}",
    "closure names": "def make(«a¦z», m): return lambda row: {'v': «a¦z» - m}\nfn = make(1, 2)",
    "function names": "def «f¦g»(): return 1\ndef «one¦two»(row): return {'v': «f¦g»()}\nfn = «one¦two»",
    "global's name": "«K¦L» = 1\nfn = lambda row: {'v': «K¦L»}",
    "def to lambda": "«def fn(row): return¦fn = lambda row:» {'v': row['n']}",
    "line numbers": "«¦\n\n\nimport json\n»def fn(row): return {'v': [n for n in range(2)]}",
    "another script": "#: «job.py¦elsewhere/other.py»\ndef fn(row): return {'v': row['n']}",
    "moved to a module": "«def fn(row): return {'v': 1}¦from utils import fn»\n#: utils.py\ndef fn(row): return {'v': 1}",
    "import style": "«import u¦from u import f»\nfn = lambda row: {'v': «u.f¦f»(1)}\n#: u.py\ndef f(x): return x",
    "library alias": "import numpy«¦ as np»\nfn = lambda row: {'v': float(«numpy¦np».sqrt(4))}",
    "unused global": "OTHER = «1¦2»\ndef fn(row): return {'v': 1}",
    "unused neighbour": """
        import utils
        fn = lambda row: {'v': utils.f()}
        #: utils.py
        import socket
        LIVE = socket.socket()
        def f(): return 1
        def other(): return «1¦2»""",
    "neighbour of an import in the body": """
        def fn(row):
          import utils
          from utils import f
          return {'v': utils.f() + f()}
        #: utils.py
        def f(): return 1
        def other(): return «1¦2»""",
    "unused argument": "import argparse\nargs = argparse.Namespace(k=1, out='«a¦b»')\nfn = lambda row: {'v': args.k}",
    "unused setting": "CONFIG = {'k': 1, 'rate': «1¦2»}\nfn = lambda row: {'v': CONFIG['k']}",
    "method order": "class F:\n  «a = lambda s: 1; b = lambda s: 2¦b = lambda s: 2; a = lambda s: 1»\nfn = lambda r: {'v': F().a()}",
    "pydantic model": """
        import pydantic
        «¦PADDING = [[] for _ in range(1000)]»
        class M(pydantic.BaseModel):
          k: int = 1
          @pydantic.field_validator('k')
          @classmethod
          def check(cls, k): return k
        fn = lambda row: {'v': M(k=2).k}""",
    "lock": "import threading\nL = threading.RLock()\n«¦L.acquire()»\ndef fn(row):\n  with L: return {'v': 1}",
    "logger": """
        import logging
        log = logging.getLogger('«a¦b»'); log.setLevel(«30¦40»)
        def fn(row): return {'v': log.debug('row')}""",
    "progress bar": "import tqdm\nbar = tqdm.tqdm(); bar.update(«1¦2»)\nfn = lambda row: {'v': bar.update(0) and None}",
    "memo": "import functools\n@functools.lru_cache\ndef f(n): return n\n«¦f(5)»\nfn = lambda row: {'v': f(row['n'])}",
    "array layout": "import numpy as np\nA = np.ones((2, 3), order='«C¦F»')\nfn = lambda row: {'v': A.tolist()}",
    "frame that was used": """
        import pandas as pd
        T = pd.DataFrame({'a': [1]}); T['b'] = 2«¦; T = T.copy(); T.index.is_unique; T.a.sum()»
        fn = lambda row: {'v': int(T.b[0])}""",
    "tokenizer's last call": """
        from support import make_tokenizer
        tok = make_tokenizer()
        «¦tok('a', padding='max_length', truncation=True, max_length=7)»
        fn = lambda row: {'v': tok(row['text'])['input_ids']}""",
    "fitted vectorizer": """
        from sklearn.feature_extraction.text import TfidfVectorizer
        words = TfidfVectorizer().fit(['a cab', 'the cab'])
        fn = lambda row: {'v': words.transform([row['text']]).toarray()[0].tolist()}""",
    "hook": """
        class Client:
          def __init__(self): self.model = 'm'
          def __fingerprint__(self): return self.model
          def __call__(self, row): return {'v': self.model}
        fn = Client(); fn.requests = «1¦2»""",
    "run options": "fn = lambda row: {'v': 1}\noptions = dict(«num_proc=2¦num_proc=3, desc='x', writer_batch_size=1»)",
    "debug print under a version": "def fn(row):\n  «¦print(row)»\n  return {'v': 1}\noptions = dict(version='1')",
    "file saved again": "fn = lambda row: {'v': open('k.txt').read()}\n#: k.txt\n1",
    "file that is not read": "fn = lambda row: {'v': open('k.txt').read()}\n#: k.txt\n1\n#: other.txt\n«1¦2»",
    "log that is written": "fn = lambda row: {'v': open('log.txt', 'a').write('.')}\n#: log.txt\n«a¦b»",
    "other variable": "import os\nos.environ['OTHER'] = '«a¦b»'\nfn = lambda row: {'v': os.environ.get('MODE')}",
    "same seed": "import numpy as np\nnp.random.seed(1)\nfn = lambda row: {'v': np.random.rand()}\nis_random = True",
}
