"""`ds.map(fn)` on Ray, with a shared cache that is never stale and never computes twice."""

from oncemap.cache.fingerprint import FingerprintError, fingerprint, register_fingerprint
from oncemap.cache.storage import SourceChangedError, StorageError
from oncemap.cluster.failure import WorkerError
from oncemap.column import Column
from oncemap.dataset import Dataset
from oncemap.dataset_dict import DatasetDict
from oncemap.load import load_dataset
from oncemap.settings import configure
from oncemap.sources.format import MalformedFileError
from oncemap.values.features import ClassLabel, Features, Json, LargeList, List, Value

__version__ = "0.1.0"

__all__ = [
    "ClassLabel",
    "Column",
    "Dataset",
    "DatasetDict",
    "Features",
    "FingerprintError",
    "Json",
    "LargeList",
    "List",
    "MalformedFileError",
    "SourceChangedError",
    "StorageError",
    "Value",
    "WorkerError",
    "configure",
    "fingerprint",
    "load_dataset",
    "register_fingerprint",
]
