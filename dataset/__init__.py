"""`ds.map(fn)` on Ray, with a shared cache that is never stale and never computes twice."""

from oncemap import transforms
from oncemap.cache.fingerprint import FingerprintError, fingerprint, register_fingerprint
from oncemap.cache.storage import SourceChangedError, StorageError
from oncemap.cluster.failure import WorkerError
from oncemap.column import Column
from oncemap.dataset import Dataset, concatenate_datasets, interleave_datasets
from oncemap.dataset_dict import DatasetDict
from oncemap.load import load_dataset, load_from_disk
from oncemap.loading.sampler import IndexSampler, ShardOptions
from oncemap.settings import configure
from oncemap.skipped import Skipped
from oncemap.sources.format import MalformedFileError
from oncemap.values.features import (
    Array2D,
    Array3D,
    Array4D,
    Array5D,
    ClassLabel,
    Features,
    Json,
    LargeList,
    List,
    Sequence,
    Value,
)
from oncemap.values.media import Audio, Image

__version__ = "0.6.0"

__all__ = [
    "Array2D",
    "Array3D",
    "Array4D",
    "Array5D",
    "Audio",
    "ClassLabel",
    "Column",
    "Dataset",
    "DatasetDict",
    "Features",
    "FingerprintError",
    "Image",
    "IndexSampler",
    "Json",
    "LargeList",
    "List",
    "MalformedFileError",
    "Sequence",
    "ShardOptions",
    "Skipped",
    "SourceChangedError",
    "StorageError",
    "Value",
    "WorkerError",
    "concatenate_datasets",
    "configure",
    "fingerprint",
    "interleave_datasets",
    "load_dataset",
    "load_from_disk",
    "register_fingerprint",
    "transforms",
]
