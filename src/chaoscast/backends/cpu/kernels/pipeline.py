"""Numba pipelines that optimize each kernel once, which halves the time to compile.

By default Numba optimizes every function three times and emits its machine code, and repeats that
work in each caller, into which it links a copy. Here a function that only kernels call stays
unoptimized LLVM IR until it is linked into a kernel.
"""

from types import SimpleNamespace
from typing import Any

from llvmlite import binding
from numba import config
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _KernelLibrary(JITCodeLibrary):
    """Runs one module pipeline. Numba's other passes serve to prune reference counting."""

    unrolls_loops = True

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        options = binding.create_pipeline_tuning_options(config.OPT)
        options.loop_vectorization, options.slp_vectorization = bool(config.LOOP_VECTORIZE), False
        options.loop_unrolling = options.loop_interleaving = self.unrolls_loops
        builder = binding.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _SimdKernelLibrary(_KernelLibrary):
    unrolls_loops = False


class _SubroutineLibrary(_KernelLibrary):
    """Has no machine code, and hence no function pointer or environment to register."""

    codegen = SimpleNamespace(set_env=lambda *_: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


def _create_compiler(library_class: type[_KernelLibrary]) -> Any:
    class LibraryCompiler(Compiler):
        def define_pipelines(self) -> Any:
            state = self.state
            state.library = library_class(state.targetctx.codegen(), state.func_id.func_qualname)
            state.library.enable_object_caching()
            return super().define_pipelines()

    return LibraryCompiler


KERNEL_COMPILER = _create_compiler(_KernelLibrary)
SIMD_KERNEL_COMPILER = _create_compiler(_SimdKernelLibrary)
SUBROUTINE_COMPILER = _create_compiler(_SubroutineLibrary)
