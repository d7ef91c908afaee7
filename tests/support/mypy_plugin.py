"""Makes `typed_dict.get(key)` an error unless the TypedDict declares `key`. mypy itself infers `object`."""

from functools import partial

from mypy.errorcodes import LITERAL_REQ, TYPEDDICT_ITEM
from mypy.plugin import Plugin
from mypy.plugins.common import try_getting_str_literals
from mypy.plugins.default import DefaultPlugin
from mypy.types import TypedDictType


class TypedDictGetPlugin(Plugin):
    def get_method_hook(self, fullname):
        if fullname != "typing.Mapping.get":
            return None
        # Only the first plugin with a hook is called, and the default one infers the return type.
        return partial(check_get_call, DefaultPlugin(self.options).get_method_hook(fullname))


def check_get_call(infer_return_type, context):
    if isinstance(context.type, TypedDictType) and context.args and context.args[0]:
        type_name = context.type.fallback.type.name
        keys = try_getting_str_literals(context.args[0][0], context.arg_types[0][0])
        if keys is None:
            message = f'The key of TypedDict "{type_name}" must have a Literal type'
            context.api.fail(message, context.context, code=LITERAL_REQ)
        for key in keys or ():
            if key not in context.type.items:
                message = f'TypedDict "{type_name}" has no key "{key}"'
                context.api.fail(message, context.context, code=TYPEDDICT_ITEM)
    return infer_return_type(context)


def plugin(version):
    return TypedDictGetPlugin
