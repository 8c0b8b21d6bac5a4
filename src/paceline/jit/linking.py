"""Compiles a subroutine only as a part of the kernels that call it.

Numba optimises each function and makes its machine code, and then does both again in every caller. A
subroutine five calls deep would cost six times over.
"""

from typing import Any

from numba import types
from numba.core import codegen, compiler, registry


class _LinkedOnly(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        """Keep the functions as they are for callers, and have LLVM emit none of them here."""
        module = self._final_module
        self._shared_module = module.clone()
        for owner, linkage in ((self._shared_module, "linkonce_odr"), (module, "available_externally")):
            for function in owner.functions:
                if not function.is_declaration and function.linkage.name not in ("internal", "private"):
                    function.linkage = linkage


class SubroutineCompiler(compiler.Compiler):
    def __init__(self, typing_context: Any, target_context: Any, library: Any, *others: Any) -> None:
        own = _LinkedOnly(target_context.codegen(), "subroutine")
        super().__init__(typing_context, target_context, own, *others)


class Subroutine(registry.CPUDispatcher):
    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        """Compile once for a type of argument, and not again for each constant that is passed."""
        return super().get_call_template(tuple(map(types.unliteral, arguments)), keywords)
