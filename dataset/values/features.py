"""Column types as `datasets` spells them, and their place in an Arrow schema."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import reduce
from pathlib import Path
from typing import Any

import pyarrow as pa

from oncemap.values.media import Audio, Image, media_feature
from oncemap.values.types import (
    JSON,
    STORED_FILE,
    exported_type,
    holds_media,
    is_json,
    is_list,
    is_media,
    is_stored_file,
    is_struct,
    map_leaves,
    public_type,
)

# On a field whose feature says more than its Arrow type does.
_FIELD_KEY = b"oncemap.feature"
_SCHEMA_KEY = b"huggingface"
_DTYPE_NAMES = {"halffloat": "float16", "float": "float32", "double": "float64", "date32[day]": "date32"}
_DTYPE_NAMES["date64[ms]"] = "date64"


@dataclass(frozen=True)
class Value:
    """A scalar, such as `Value("int32")` or `Value("timestamp[ms, tz=UTC]")`."""

    dtype: str

    def __repr__(self) -> str:
        return f"Value({self.dtype!r})"

    @property
    def pa_type(self) -> pa.DataType:
        if zoned := re.fullmatch(r"timestamp\[(\w+), *tz=(.+)\]", self.dtype):
            return pa.timestamp(*zoned.groups())
        if decimal := re.fullmatch(r"(decimal\d+)\((\d+), *(-?\d+)\)", self.dtype):
            return getattr(pa, decimal[1])(int(decimal[2]), int(decimal[3]))
        try:
            return pa.type_for_alias(self.dtype)
        except ValueError:
            raise ValueError(f"{self.dtype!r} is not an Arrow type such as 'int32' or 'string'.") from None


@dataclass(frozen=True)
class Json:
    """Values of mixed types, or dicts with differing keys. They read back as Python values."""

    pa_type = JSON


class ClassLabel:
    """Integers from 0 that stand for `names`. -1 is an unlabelled row."""

    dtype, pa_type = "int64", pa.int64()

    def __init__(
        self, num_classes: int | None = None, names: Iterable[object] | None = None, names_file: str | None = None
    ) -> None:
        if names is None and names_file is not None:
            names = filter(None, map(str.strip, Path(names_file).read_text("utf-8").splitlines()))
        if names is None and num_classes is None:
            raise ValueError("ClassLabel needs names or num_classes.")
        self.names = [str(name) for name in (range(num_classes or 0) if names is None else names)]
        self._numbers = {name: number for number, name in enumerate(self.names)}
        if len(self._numbers) != len(self.names) or num_classes not in (None, len(self.names)):
            raise ValueError(f"ClassLabel needs {num_classes or 'all'} different names, got {self.names}.")

    @property
    def num_classes(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"ClassLabel(names={self.names!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ClassLabel) and other.names == self.names

    def __hash__(self) -> int:
        return hash(tuple(self.names))

    def str2int(self, names: str | Iterable[str]) -> Any:
        if not isinstance(names, str):
            return [self.str2int(name) for name in names]
        if names not in self._numbers:
            raise ValueError(f"{names!r} is not one of the labels {self.names}.")
        return self._numbers[names]

    def int2str(self, numbers: int | Iterable[int]) -> Any:
        numbers = numbers.tolist() if hasattr(numbers, "tolist") else numbers
        if isinstance(numbers, Iterable):
            return [self.int2str(number) for number in numbers]
        if not 0 <= numbers < self.num_classes:
            raise ValueError(f"{numbers} is not a label number: there are {self.num_classes} labels.")
        return self.names[numbers]


@dataclass(unsafe_hash=True)  # Scripts assign to `feature`.
class List:
    feature: Any
    length: int = -1

    def __repr__(self) -> str:
        length = f", length={self.length}" if self.length >= 0 else ""
        return f"{type(self).__name__}({self.feature!r}{length})"

    @property
    def pa_type(self) -> pa.DataType:
        return pa.list_(arrow_type(self.feature), self.length)


class LargeList(List):
    @property
    def pa_type(self) -> pa.DataType:
        return pa.large_list(arrow_type(self.feature))


class _OfLists(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, List)


class Sequence(metaclass=_OfLists):
    """`List`, except that a sequence of a dict is a dict of lists."""

    def __new__(cls, feature: Any, length: int = -1) -> Any:
        if isinstance(feature, Mapping):
            return {name: List(member, length) for name, member in feature.items()}
        return List(feature, length)


@dataclass(frozen=True)
class ArrayND:
    """Arrays of one shape, of which the first size may be None. NumPy and torch formats keep the dtype."""

    shape: tuple[int | None, ...]
    dtype: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        if type(self).__name__ != f"Array{len(self.shape)}D":
            raise ValueError(f"{type(self).__name__} cannot have the shape {self.shape}.")

    @property
    def pa_type(self) -> pa.DataType:
        return reduce(lambda item, _: pa.list_(item), self.shape, Value(self.dtype).pa_type)


class Array2D(ArrayND): ...


class Array3D(ArrayND): ...


class Array4D(ArrayND): ...


class Array5D(ArrayND): ...


_ARRAYS = {kind.__name__: kind for kind in (Array2D, Array3D, Array4D, Array5D)}
_MEDIA: dict[str, Any] = {"Image": Image, "Audio": Audio}


@dataclass(frozen=True)
class Other:
    """Any other feature or Arrow type. Values come as they are stored, and the description is written back."""

    pa_type: pa.DataType
    description: dict[str, Any] | None = field(default=None, hash=False)


class Features(dict[str, Any]):
    """Column names, each with its feature. A dict of features is a struct."""

    @classmethod
    def from_arrow_schema(cls, schema: pa.Schema) -> "Features":
        return cls({column.name: feature_of(column) for column in own_schema(schema)})

    @property
    def arrow_schema(self) -> pa.Schema:
        """With the metadata from which `datasets` reads features."""
        columns = [(name, _without_media(arrow_type(feature))) for name, feature in self.items()]
        described = {name: found for name, feature in self.items() if (found := _describe(feature))}
        return pa.schema(columns, metadata={_SCHEMA_KEY: json.dumps({"info": {"features": described}})})

    def to_dict(self) -> dict[str, Any]:
        return {name: _describe(feature) for name, feature in self.items()}

    def copy(self) -> "Features":
        return Features(self)


def arrow_type(feature: Any) -> pa.DataType:
    if isinstance(feature, Mapping):
        return pa.struct([(name, arrow_type(member)) for name, member in feature.items()])
    if isinstance(feature, list | tuple) and len(feature) == 1:
        return pa.list_(arrow_type(feature[0]))
    if not hasattr(feature, "pa_type"):
        raise TypeError(f"{feature!r} is not a feature such as Value('int64'), List(...) or ClassLabel(...).")
    return feature.pa_type


def feature_of(column: pa.Field) -> Any:
    description = (column.metadata or {}).get(_FIELD_KEY)
    return _feature(column.type, description and json.loads(description))


def field_for(name: str, feature: Any) -> pa.Field:
    kind, description = arrow_type(feature), _describe(feature)
    says_more = description is not None and description != _describe(_feature(kind, None))
    return pa.field(name, kind, metadata={_FIELD_KEY: json.dumps(description)} if says_more else None)


def _without_media(kind: pa.DataType) -> pa.DataType:
    return map_leaves(kind, lambda leaf: STORED_FILE if is_media(leaf) else leaf) if holds_media(kind) else kind


def exported_field(column: pa.Field) -> pa.Field:
    """In the type that other tools expect, and still with its feature."""
    description = _describe(feature_of(column)) if holds_media(column.type) else None
    exported = column.with_type(exported_type(column.type))
    return exported.with_metadata({_FIELD_KEY: json.dumps(description)}) if description else exported


def repeated_names(names: Iterable[str]) -> list[str]:
    return sorted(name for name, count in Counter(names).items() if count > 1)


def own_schema(schema: pa.Schema) -> pa.Schema:
    """A file's or a table's schema as a dataset holds it: plain types, with features on their fields."""
    if repeated := repeated_names(schema.names):
        raise ValueError(f"More than one column is named {', '.join(map(repr, repeated))}.")
    stored = json.loads((schema.metadata or {}).get(_SCHEMA_KEY, "{}"))
    described = (stored.get("info") or {}).get("features") or {}
    columns = []
    for column in schema:
        own = (column.metadata or {}).get(_FIELD_KEY)
        description = json.loads(own) if own else described.get(column.name)
        columns.append(field_for(column.name, _feature(public_type(column.type), description)))
    return pa.schema(columns)


def field_from(name: str, feature: Any) -> pa.Field:
    """Takes one of our features, or one of `datasets`."""
    module = type(feature).__module__.partition(".")[0]
    return schema_for((sys.modules[module].Features if module == "datasets" else Features)({name: feature})).field(0)


def schema_for(features: Any) -> pa.Schema:
    """Takes our Features or those of `datasets`, a plain dict of ours, or an Arrow schema."""
    if isinstance(features, pa.Schema):
        return own_schema(features)
    return own_schema((features if hasattr(features, "arrow_schema") else Features(features)).arrow_schema)


def _feature(kind: pa.DataType, description: Any) -> Any:
    """The Arrow type decides; a description that no longer fits it is ignored."""
    if isinstance(description, list):
        description = {"_type": "List", "feature": description[0]}
    description = description or {}
    name = description.get("_type") if isinstance(description.get("_type"), str) else None
    if name == "ClassLabel" and pa.types.is_integer(kind):
        return ClassLabel(names=description["names"]) if kind == pa.int64() else Value(str(kind))
    if is_json(kind):
        return Json()
    if is_media(kind):
        return media_feature(kind)
    if name in _MEDIA and is_stored_file(kind):
        known = {option.name for option in fields(_MEDIA[name])}
        return _MEDIA[name](**{option: value for option, value in description.items() if option in known})
    if name in _ARRAYS and is_list(kind):
        return _ARRAYS[name](description["shape"], description["dtype"])
    if name not in (None, "Value", "List", "LargeList", "Sequence", "ClassLabel", "Json"):
        return Other(kind, description)
    if is_list(kind):
        item = _feature(kind.value_type, description.get("feature"))
        return LargeList(item) if pa.types.is_large_list(kind) else List(item, getattr(kind, "list_size", -1))
    if is_struct(kind):
        # An old Sequence of a dict is a dict of lists.
        members = {key: [item] for key, item in description["feature"].items()} if name == "Sequence" else description
        return {member.name: _feature(member.type, members.get(member.name)) for member in kind}
    if kind.num_fields or isinstance(kind, pa.BaseExtensionType) or pa.types.is_fixed_size_binary(kind):
        return Other(kind)
    return Value(_DTYPE_NAMES.get(str(kind), str(kind)))


def _describe(feature: Any) -> Any:
    """As `datasets` stores it, or None where it has no such feature."""
    if isinstance(feature, Mapping):
        members = {name: _describe(member) for name, member in feature.items()}
        return None if None in members.values() else members
    if isinstance(feature, list | tuple):
        feature = List(feature[0])
    if isinstance(feature, List):
        item = _describe(feature.feature)
        length = {"length": feature.length} if feature.length >= 0 else {}
        return item and {"feature": item, **length, "_type": type(feature).__name__}
    if isinstance(feature, ClassLabel):
        return {"names": feature.names, "_type": "ClassLabel"}
    if isinstance(feature, ArrayND):
        return {"shape": list(feature.shape), "dtype": feature.dtype, "_type": type(feature).__name__}
    if isinstance(feature, Image | Audio):
        changed = {name: value for name, value in vars(feature).items() if value != getattr(type(feature), name)}
        return {**changed, "_type": type(feature).__name__}
    if isinstance(feature, Value):
        return {"dtype": feature.dtype, "_type": "Value"}
    return {"_type": "Json"} if isinstance(feature, Json) else getattr(feature, "description", None)
