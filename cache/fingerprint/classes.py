"""What decides how one of the user's classes behaves."""

from functools import partial
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from oncemap.cache.fingerprint.bindings import annotated_names
from oncemap.cache.fingerprint.rules import IfMentioned

# Counted only if some code asks for them.
_DESCRIPTIVE = ("__module__", "__qualname__", "__doc__", "__annotations__", "__orig_bases__", "__parameters__")
# Caches, source positions, and what is compiled from attributes that do count.
_DERIVED = frozenset(
    {
        "__firstlineno__",
        "__static_attributes__",
        "__slotnames__",
        "__signature__",
        "__abstractmethods__",
        "_abc_impl",
        "_value2member_map_",
        "_hashable_values_",
        "__pydantic_core_schema__",
        "__pydantic_validator__",
        "__pydantic_serializer__",
        "__pydantic_parent_namespace__",
        "__pydantic_setattr_handlers__",
    }
)
_METHODS = (FunctionType, staticmethod, classmethod, property)


def class_content(cls: type) -> list[Any]:
    if vars(cls).get("__pydantic_complete__") is False:
        # It refers to a class that was defined after it, and would finish itself on first use.
        cls.model_rebuild(raise_errors=False)  # type: ignore[attr-defined]
    members = {
        name: member
        for name, member in vars(cls).items()
        if name not in _DERIVED
        and name not in _DESCRIPTIVE
        and not isinstance(member, GetSetDescriptorType | MemberDescriptorType)
    }
    # Methods can move. The order of other attributes can show, as with an enum's members.
    methods = {name: members.pop(name) for name in sorted(members) if isinstance(members[name], _METHODS)}
    descriptive = [IfMentioned((name,), partial(vars(cls).get, name), True) for name in _DESCRIPTIVE]
    descriptive += [
        IfMentioned((), partial(annotated_names, cls), True),
        IfMentioned(("__dict__",), lambda: [name for name in vars(cls) if name not in _DERIVED], True),
    ]
    if "__total__" in members:
        members["__annotations__"] = cls.__annotations__  # They are all that a TypedDict is.
    subclasses = IfMentioned(("__subclasses__",), lambda: type.__subclasses__(cls), is_indirect=True)
    # The name shows in the repr of dataclasses and enums.
    return [cls.__name__, type(cls), cls.__bases__, members, methods, *descriptive, subclasses]
