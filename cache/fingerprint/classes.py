"""What decides how one of the user's classes behaves."""

from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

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
    members = {
        name: member
        for name, member in vars(cls).items()
        if name not in _DERIVED
        and name not in _DESCRIPTIVE
        and not isinstance(member, GetSetDescriptorType | MemberDescriptorType)
    }
    # Methods can move. The order of other attributes can show, as with an enum's members.
    methods = {name: members.pop(name) for name in sorted(members) if isinstance(members[name], _METHODS)}
    # A library that is handed the class may build a schema from its descriptions and annotations.
    is_schema = "__pydantic_fields__" in members
    descriptive = [
        IfMentioned((name, "model_json_schema") if is_schema else (name,), lambda name=name: vars(cls).get(name), True)
        for name in _DESCRIPTIVE
    ]
    subclasses = IfMentioned(("__subclasses__",), lambda: type.__subclasses__(cls), is_indirect=True)
    # The name shows in the repr of dataclasses and enums.
    return [cls.__name__, type(cls), cls.__bases__, members, methods, *descriptive, subclasses]
